import shutil
import signal
import subprocess

import clickhouse_connect
import pytest

from tests.clickhouse_front import CREDENTIALS, clickhouse
from tests.processes import Server, complaint, free_port, loopstop, python
from tests.upkeep import disk
from tests.upkeep.work import research

pytestmark = pytest.mark.store


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """A folder that any start would change: it has a log to fold in."""
    server = Server(tmp_path_factory.mktemp("crashed")).start()
    server.send(research("s1", "text").spans)
    server.kill(all=True)
    server.stop(signal.SIGKILL)
    return server.data


@pytest.fixture
def data(crashed, tmp_path):
    return shutil.copytree(crashed, tmp_path / "data", symlinks=True)


def assert_refused_untouched(data, *more):
    def contents():
        # The first names the last process to try. The second is SQLite's index of its log, and no data.
        return {
            name: raw for name, raw in disk.files(data).items() if name not in ("lock", "orders.sqlite3-shm")
        }

    before = contents()
    options = ("--port", 0, "--grpc-port", 0, "--data", data, "--policy", "strict", "--retention", "1d")
    assert "newer Loopstop" in complaint(loopstop("serve", *options, *more))
    assert contents() == before


@pytest.mark.parametrize("ending", ["db.close()", "os._exit(0)"])
def test_a_newer_control_file_is_refused_and_neither_store_is_written_to(data, ending):
    program = f"""
        import os, sqlite3
        db = sqlite3.connect("orders.sqlite3")
        db.execute("PRAGMA user_version = 999")
        {ending}
    """
    subprocess.run(python(program), cwd=data, check=True)
    (data / "clickhouse" / "schema").write_text("1\n")
    assert_refused_untouched(data)


def test_a_newer_embedded_store_is_refused_and_neither_store_is_written_to(data):
    assert int((data / "clickhouse" / "schema").read_text()) > 1
    (data / "clickhouse" / "schema").write_text("999\n")
    assert_refused_untouched(data)


def test_a_newer_database_on_a_server_is_refused_and_neither_store_is_written_to(data, tmp_path):
    port = free_port()
    dsn = f"http://{CREDENTIALS}@127.0.0.1:{port}/default"
    with clickhouse(tmp_path, port), clickhouse_connect.get_client(dsn=dsn) as client:
        client.command("CREATE TABLE migrations ENGINE = MergeTree ORDER BY () AS SELECT 999 AS number")
        before = disk.files(tmp_path / "engine")
        assert_refused_untouched(data, "--clickhouse", dsn)
        assert disk.files(tmp_path / "engine") == before
