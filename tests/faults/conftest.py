from contextlib import contextmanager

import pytest

from tests.clickhouse_front import CREDENTIALS, clickhouse
from tests.processes import free_port


class Store:
    """A ClickHouse that a test can make slow."""

    def __init__(self, folder, port):
        self.folder, self.port = folder, port

    def options(self, database):
        return "--clickhouse", f"http://{CREDENTIALS}@127.0.0.1:{self.port}/{database.replace('-', '_')}"

    @contextmanager
    def holding(self, text=""):
        """Requests with this text in them are not answered until the block ends."""
        (self.folder / "holding").unlink(missing_ok=True)
        (self.folder / "next").write_text(text)
        (self.folder / "next").rename(self.folder / "hold")
        try:
            yield (self.folder / "holding").exists
        finally:
            (self.folder / "hold").unlink()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    made = Store(tmp_path_factory.mktemp("clickhouse"), free_port())
    with clickhouse(made.folder, made.port):
        yield made
