from contextlib import closing

import pytest

from tests.history.archive import Archive


@pytest.fixture(scope="module")
def archive(new_database):
    with new_database() as database, closing(Archive(database)) as opened:
        yield opened
