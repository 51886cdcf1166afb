import io
import json
import random
import socket
import sqlite3
import threading
import zipfile
from contextlib import closing

import pytest

from loopstop_processor.control_file import ControlFile
from loopstop_processor.store.clients import Clients
from loopstop_processor.store.database import Database
from loopstop_processor.upkeep.backup import backup
from loopstop_processor.upkeep.manifest import BadBackup, checked
from tests.clickhouse_front import CREDENTIALS, clickhouse
from tests.processes import Server, complaint, eventually, free_port, loopstop
from tests.traces import Agent, stamped
from tests.upkeep import disk
from tests.upkeep.work import ask_to_delete, research, stored, wait_until_done

pytestmark = pytest.mark.store

ODD = "\ufeff\\N\ttab\nline\r\0'会话\\"
ASKED = ("/audit", "/orders", "/loops", "/policy/versions", "/sessions/loop", "/postmortems/loop")


def answers(server):
    listed = [one | {"tension": None} for one in server.get("/sessions")]
    return [listed, *map(server.get, ASKED), *(stored(server, name) for name in ("long", ODD))]


def backed_up(server, file):
    done = loopstop("backup", file, env={"LOOPSTOP_URL": server.url})
    assert (done.returncode, done.stderr) == (0, "")
    return file


def restored(file, folder, *options):
    folder.mkdir(exist_ok=True)
    done = loopstop("restore", file, "--data", folder / "data", *options)
    assert (done.returncode, done.stderr) == (0, "")
    return Server(folder, *options), done.stdout


def edited(file, target, members):
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(target, "w") as copy:
        for name, content in ({name: source.read(name) for name in source.namelist()} | members).items():
            if content is not None:
                copy.writestr(name, content)
    return target


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def manifest(file, **changes):
    with zipfile.ZipFile(file) as archive:
        return {"manifest.json": json.dumps(json.loads(archive.read("manifest.json")) | changes)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A backup, and what its server said at the time."""
    folder = tmp_path_factory.mktemp("original")
    server = Server(folder, "--retention", "30d").start()
    try:
        loop = stamped(Agent("loop").prompt("Go.").loop(8, tokens=100).spans)
        server.send(research("long", "text").spans + research(ODD, ODD, ODD, steps=2).spans + loop)
        server.release(server.kill(all=True))
        server.kill(user="mallory")
        assert server.call("PUT", "/api/v1/policy", json={"text": "budgets.run.steps = 77", "reason": "x"}).ok
        eventually(lambda: server.get("/loops") and "kept for 30 days" in server.log.read_text())
        return backed_up(server, folder / "backup.zip"), answers(server)
    finally:
        server.stop()


def test_a_restored_server_has_the_same_reports_orders_and_audit_log(original, tmp_path):
    file, expected = original
    assert all(expected)
    assert file.stat().st_mode & 0o077 == 0
    server, said = restored(file, tmp_path)
    assert "--retention 30d" in said
    try:
        assert answers(server.start()) == expected
        assert not server.get("/check", session="loop")["allow"]
    finally:
        server.stop()
    tables = "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
    names, expiring = disk.rows(server.data, tables, f"{tables} AND engine_full LIKE '%TTL %'")
    saved = json.loads(manifest(file)["manifest.json"])["rows"]
    assert {name for (name,) in names} - saved.keys() == {"migrations", "retention", "deleting"}
    assert expiring == []


def test_a_backup_moves_to_a_clickhouse_server_and_back(original, tmp_path):
    (file, expected), port = original, free_port()
    options = ("--clickhouse", f"http://{CREDENTIALS}@127.0.0.1:{port}/traces")
    with clickhouse(tmp_path, port):
        server, _ = restored(file, tmp_path / "remote", *options)
        try:
            assert answers(server.start()) == expected
            second = backed_up(server, tmp_path / "second.zip")
            assert "has tables" in complaint(loopstop("restore", file, "--data", tmp_path / "new", *options))
            assert answers(server) == expected
        finally:
            server.stop()
    server, _ = restored(second, tmp_path / "local")
    try:
        assert answers(server.start()) == expected
    finally:
        server.stop()


def test_a_backup_under_load_has_each_span_from_before_it_and_none_in_part(own_server, tmp_path):
    server, sent, enough = own_server(), [], threading.Event()
    sender = Server(tmp_path)
    sender.url = server.url

    def keep_sending():
        while not enough.is_set():
            sender.send((agent := research(f"session-{len(sent)}", "text", steps=5)).spans)
            sent.append(agent)

    server.send(research("doomed", "text").spans)
    (thread := threading.Thread(target=keep_sending)).start()
    try:
        before = eventually(lambda: len(sent))
        deletion = ask_to_delete(server, session="doomed")
        file = backed_up(server, tmp_path / "backup.zip")
    finally:
        enough.set()
        thread.join()
    copy, _ = restored(file, tmp_path / "copy")
    try:
        wait_until_done(copy.start(), deletion)
        listed = {one["session_id"] for one in copy.get("/sessions", limit=10_000)}
        assert {agent.session for agent in sent[:before]} <= listed <= {agent.session for agent in sent}
        assert all(stored(copy, agent.session) == agent.spans for agent in sent if agent.session in listed)
    finally:
        copy.stop()


def test_a_download_that_is_broken_off_blocks_neither_the_next_nor_the_servers_stop(own_server):
    server, agent = own_server(), Agent("large")
    # More than the sockets hold, so the backup cannot end before it is read.
    for _ in range(150):
        agent.span("noise", {}).attributes.add(key="noise").value.bytes_value = random.randbytes(200_000)
    server.send(agent.spans)
    with server.call("POST", "/api/v1/backups", stream=True):
        assert "another backup" in server.call("POST", "/api/v1/backups").json()["detail"]
    second = eventually(lambda: server.call("POST", "/api/v1/backups", stream=True))
    server.process.terminate()
    eventually(lambda: not is_listening(server.port))
    assert not zipfile.is_zipfile(io.BytesIO(second.content))
    assert server.stop() == 0


def test_a_backup_whose_store_fails_halfway_says_why(tmp_path):
    with closing(Clients(Database(tmp_path))) as clients, closing(ControlFile(tmp_path / "orders")) as orders:
        pieces = backup(clients, orders)
        next(pieces)
        clients.for_writing().command("DROP TABLE chunks")
        (tmp_path / "backup.zip").write_bytes(b"".join(pieces))
    with pytest.raises(BadBackup, match=r"was not finished: .*chunks"):
        checked(tmp_path / "backup.zip")


def test_neither_command_overwrites_anything(original, server, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "is not empty" in complaint(loopstop("restore", original[0], "--data", tmp_path))
    assert "is not empty" in complaint(loopstop("restore", original[0], "--data", server.data))
    assert "exists" in complaint(loopstop("backup", tmp_path / "notes.txt", "--url", server.url))
    assert "no server" in complaint(
        loopstop("backup", tmp_path / "new", "--url", f"http://127.0.0.1:{free_port()}")
    )
    assert disk.files(tmp_path) == {"notes.txt": b"mine"}


def test_a_backup_that_is_not_whole_or_is_newer_is_refused_before_anything_is_written(original, tmp_path):
    file, whole = original[0], original[0].read_bytes()
    middle = len(whole) // 2
    (tmp_path / "short").write_bytes(whole[:middle])
    (tmp_path / "spoilt").write_bytes(whole[:middle] + bytes(100) + whole[middle + 100 :])
    faults = {
        tmp_path / "absent": "cannot be read",
        tmp_path / "short": "cut short",
        tmp_path / "spoilt": "damaged",
        edited(file, tmp_path / "failed", {"manifest.json": None, "failure.txt": "it broke"}): "it broke",
        edited(file, tmp_path / "lacking", {"chunks.tsv": None}): "lacks chunks.tsv",
        edited(file, tmp_path / "newer", manifest(file, store_schema=999)): "newer Loopstop",
    }
    for bad, cause in faults.items():
        assert cause in complaint(loopstop("restore", bad, "--data", tmp_path / "data"))
        assert not (tmp_path / "data").exists()


def test_a_restore_that_failed_halfway_is_not_served(original, tmp_path):
    bad = edited(original[0], tmp_path / "bad", {"chunks.tsv": "no such row\n"})
    assert "restore failed" in complaint(loopstop("restore", bad, "--data", tmp_path / "data"))
    options = ("--port", 0, "--grpc-port", 0, "--data", tmp_path / "data")
    assert "was not finished" in complaint(loopstop("serve", *options))


def test_a_backup_of_an_earlier_schema_is_migrated(original, tmp_path):
    with closing(sqlite3.connect(tmp_path / "orders")) as db:
        db.execute("PRAGMA user_version = 0")
    members = {
        "orders.sqlite3": (tmp_path / "orders").read_bytes(),
        "aliases.tsv": "a-trace\ta-session\t2026-01-02 03:04:05.678\n",
        **manifest(original[0], store_schema=2, rows={"aliases": 1}),
    }
    server, _ = restored(edited(original[0], tmp_path / "old", members), tmp_path)
    assert disk.rows(server.data, "SELECT alias, toString(needed_at) FROM aliases") == [
        [["a-trace", "2026-01-02 03:04:05.678"]]
    ]
