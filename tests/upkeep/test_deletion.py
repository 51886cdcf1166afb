import json
import os
import pty
import secrets
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest

from loopstop_processor.history.postmortems import LONG_SPANS
from loopstop_processor.upkeep.deletion_book import DELETED_REASON
from tests.clickhouse_front import CREDENTIALS, clickhouse
from tests.processes import LOOPSTOP, complaint, eventually, free_port, loopstop
from tests.traces import Agent, protobuf, stamped
from tests.upkeep import disk
from tests.upkeep.work import ask_to_delete, research, stored, wait_until_done

pytestmark = pytest.mark.store


def marker():
    """Repeated, since compression leaves a random word as it is where it stands alone."""
    return "confidential" * 3 + secrets.token_hex(4)


@contextmanager
def kept_from_finishing(server):
    """A deletion's last step waits for those who read the control file."""
    with closing(sqlite3.connect(server.data / "orders.sqlite3")) as db:
        db.execute("BEGIN")
        db.execute("SELECT * FROM audit").fetchall()
        yield


def test_a_users_data_leaves_every_table_and_the_disk_and_nobody_elses_does(own_server):
    server, secret, other = own_server(), marker(), marker()
    ada, bob = f"ada-{secrets.token_hex(4)}", "bob"
    names = [f"session-{secrets.token_hex(4)}" for _ in range(3)]
    chunked, kept = research(names[0], secret, ada), research("kept", other, bob)
    long, unnamed = Agent(names[1]).prompt("Go."), research(None, secret, steps=2)
    long.extra = {"user.id": ada}
    for _ in range(LONG_SPANS // 2):
        long.step("search", {"for": secret}, "No results.")
    server.send(unnamed.spans)
    unnamed.session, unnamed.extra = names[2], {"user.id": ada}
    unnamed.reply("Done.")
    server.send(chunked.spans + kept.spans + unnamed.spans[-1:] + stamped(long.spans))
    assert secret in json.dumps(server.get(f"/postmortems/{names[1]}"))
    eventually(lambda: server.get("/loops"))
    traces = [agent.trace_id.hex() for agent in (chunked, long, unnamed)]
    assert server.get("/reach", all=True)["sessions"] > 1
    before = disk.holding(server.data, secret)
    assert len(before) >= 3
    assert any(secret.encode() not in disk.files(server.data).get(name, secret.encode()) for name in before)
    assert all(disk.holding(server.data / "clickhouse", name) for name in (ada, *names, *traces))

    deletion = ask_to_delete(server, user=ada)
    wait_until_done(server, deletion)

    assert disk.holding(server.data, secret) == []
    for name in (ada, *names, *traces):
        assert disk.holding(server.data / "clickhouse", name) == []
    assert [server.report(name) for name in names + traces] == [{}] * 6
    assert server.call("GET", f"/api/v1/postmortems/{names[1]}").status_code == 404
    assert [one["session_id"] for one in server.get("/sessions")] == ["kept"]
    assert server.get("/loops") == server.get("/notices") == []
    assert server.get("/reach", all=True)["sessions"] == 1
    assert stored(server, "kept") == kept.spans
    assert disk.holding(server.data, other)
    entry = server.get("/audit")[0]
    assert (entry["action"], entry["reason"]) == ("delete", "asked to")
    assert entry["detail"] == f"user {ada} (sessions: 3, spans: {16 + LONG_SPANS + 5})"
    assert [one["id"] for one in server.get("/deletions")] == [deletion]

    # Not a clean stop, which would tidy up. Each part is a folder, so one that is left over is counted.
    server.stop(signal.SIGKILL)
    parts = {path.parent.name for path in (server.data / "clickhouse" / "store").rglob("checksums.txt")}
    (active,) = disk.rows(server.data, "SELECT name FROM system.parts WHERE active")
    assert parts == {name for (name,) in active}


def test_a_session_that_goes_on_is_stored_whole_again_and_has_a_new_post_mortem(server, session_id):
    secret = marker()
    first = research(session_id, secret)
    server.send(first.spans)
    assert secret in json.dumps(server.get(f"/postmortems/{session_id}"))
    deletion = ask_to_delete(server, session=first.trace_id.hex())
    del first.spans[:]
    server.send(first.step("fetch", {"page": 8}, "Meanwhile.").spans)
    wait_until_done(server, deletion)
    server.send(first.step("fetch", {"page": 9}, "Afterwards.").spans[2:])
    assert stored(server, session_id) == stored(server, first.trace_id.hex()) == first.spans
    assert [one["steps"] for one in server.get("/sessions", q=session_id)] == [4]

    wait_until_done(server, ask_to_delete(server, session=session_id))
    # As many spans as the post-mortem in memory was made from.
    server.send(research(session_id, "something else").spans)
    assert secret not in json.dumps(server.get(f"/postmortems/{session_id}"))


def test_a_kill_outlives_the_data_and_only_the_audit_log_keeps_its_words(server, session_id):
    tool, agent = marker(), Agent(session_id).prompt("Go.")
    for _ in range(5):
        agent.step(tool, {}, "No results.")
    server.send(stamped(agent.spans))
    order = eventually(lambda: server.get("/check", session=session_id)["order"])
    heard = [{"order": order, "state": "received", "process": "p", "service": "test", "session": session_id}]
    assert server.call("POST", "/api/v1/acknowledgements", json=heard).ok
    eventually(lambda: server.acknowledged(order, "received"))
    server.kill("an operator's words", session=session_id)
    log = [(one["number"], one["reason"]) for one in server.get("/audit")]

    wait_until_done(server, ask_to_delete(server, session=session_id))

    check = server.get("/check", session=session_id)
    assert (check["allow"], check["reason"]) == (False, DELETED_REASON)
    assert {one["reason"] for one in server.get("/orders")} == {DELETED_REASON, "an operator's words"}
    assert server.acknowledged(order, "received") == []
    assert [(one["number"], one["reason"]) for one in server.get("/audit", limit=len(log) + 1)[1:]] == log
    assert disk.holding(server.data, tool) == ["orders.sqlite3"]
    assert (server.data / "orders.sqlite3").read_bytes().count(tool.encode()) == 1
    assert sum(tool in reason for _, reason in log) == 1


def test_a_deletion_is_finished_after_a_crash_and_spares_what_came_later(own_server):
    server, secret = own_server(), marker()
    server.send(research("doomed", secret).spans)
    with kept_from_finishing(server):
        deletion = ask_to_delete(server, session="doomed")
        server.stop(signal.SIGKILL)
    with closing(sqlite3.connect(server.data / "orders.sqlite3")) as db:
        assert db.execute("SELECT done_at FROM deletions").fetchall() == [(None,)]
    (server.data / "scratch" / "insert.native").write_text(secret)
    later = research("doomed", "later")
    server.start().send(later.spans)
    wait_until_done(server, deletion)
    assert disk.holding(server.data, secret) == []
    assert stored(server, "doomed") == later.spans


def test_a_deletion_waits_for_a_clickhouse_server_while_orders_go_on(own_server, tmp_path):
    port, secret = free_port(), marker()
    server = own_server("--clickhouse", f"http://{CREDENTIALS}@127.0.0.1:{port}/traces")
    with kept_from_finishing(server):
        with clickhouse(tmp_path, port):
            eventually(lambda: server.export(protobuf(research("kept", "other").spans)).ok)
            server.send(research("doomed", secret).spans)
            assert disk.holding(tmp_path / "engine", secret)
            deletion = ask_to_delete(server, session="doomed")
        eventually(lambda: server.get(f"/deletions/{deletion}")["trouble"])
    server.release(server.kill(all=True))
    assert (
        server.call("POST", "/api/v1/deletions", json={"session": "kept", "reason": "no"}).status_code == 503
    )
    with clickhouse(tmp_path, port):
        wait_until_done(server, deletion)
        assert (len(stored(server, "doomed")), len(stored(server, "kept"))) == (0, 16)
        assert disk.holding(tmp_path / "engine", secret) == []


def test_the_command_previews_asks_and_waits(server, session_id):
    user, env = f"{session_id}'; --\x1b[2J", {"LOOPSTOP_URL": server.url}
    agent = research(session_id, "text", user, steps=1)
    agent.extra = {"user.id": "grace"}
    agent.reply("Done.")
    server.send(agent.spans)
    preview = loopstop("delete", "--user", user, "--dry-run", env=env).stdout
    assert all(part in preview for part in ("3 spans and 0 findings", f"  {session_id}\n", "spans of: grace"))
    assert "\x1b" not in preview
    assert "give --yes and --reason" in loopstop("delete", session_id, "--reason", "x", env=env).stderr
    assert on_a_terminal(env, "n\n", "delete", session_id).returncode == 1
    assert stored(server, session_id) == agent.spans
    done = on_a_terminal(env, "y\nshe asked\n", "delete", "--user", user)
    assert done.stdout.strip().startswith("Deleted 3 spans in 1 session")
    assert (stored(server, session_id), server.get("/audit")[0]["reason"]) == ([], "she asked")
    assert "has nothing of session" in complaint(
        loopstop("delete", session_id, "-y", "--reason", "x", env=env)
    )
    assert "name one thing" in complaint(loopstop("delete", "--user", "", env=env))


@pytest.mark.parametrize("whose", [{}, {"user": ""}, {"session": "s", "user": "u"}, {"all": True}])
def test_a_deletion_must_name_one_thing(server, whose):
    assert server.call("POST", "/api/v1/deletions", json=whose | {"reason": "x"}).status_code == 422


def test_only_an_operator_may_delete_or_take_a_backup(server):
    paths = server.call("GET", "/openapi.json").json()["paths"]
    assert [paths[f"/api/v1/{name}"]["post"]["x-roles"] for name in ("deletions", "backups")] == [
        ["operator"]
    ] * 2


def on_a_terminal(env, typed, *arguments):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "w") as keyboard, os.fdopen(theirs) as terminal:
        print(typed, end="", file=keyboard, flush=True)
        command = [*LOOPSTOP, *arguments]
        return subprocess.run(command, stdin=terminal, env=os.environ | env, capture_output=True, text=True)
