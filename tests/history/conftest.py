from contextlib import closing

import pytest

from loopstop_processor.store.database import Database
from tests.history.archive import Archive


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    with closing(Archive(Database(tmp_path_factory.mktemp("history")))) as opened:
        yield opened
