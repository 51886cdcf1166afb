import socket

import pytest

from tests.clickhouse_front import CREDENTIALS, clickhouse
from tests.end_to_end.drill import assert_a_kill_stops_an_agent
from tests.processes import complaint, eventually, free_port, loopstop
from tests.traces import Agent, protobuf, stamped

pytestmark = pytest.mark.faults


def test_a_clickhouse_server_stores_spans_and_its_absence_stops_neither_detection_nor_orders(
    own_server, tmp_path
):
    port = free_port()
    with clickhouse(tmp_path, port):
        server = own_server("--clickhouse", f"http://{CREDENTIALS}@127.0.0.1:{port}/traces")
        server.send(Agent("long", plain=True).prompt("Fix it.").edit_and_test(20).spans)
        assert server.report("long")["llm_calls"] == 40
    assert not (server.data / "clickhouse").exists()

    loop = protobuf(stamped(Agent("loop").prompt("Go.").loop(5).spans))
    assert server.export(loop).status_code == 503
    assert server.call("GET", "/api/v1/sessions/long").status_code == 503
    assert not server.get("/check", session="loop")["allow"]
    server.release(server.kill(all=True))
    ready = server.call("GET", "/readyz")
    assert (ready.status_code, ready.json()) == (200, {"store": "failing"})

    with clickhouse(tmp_path, port):
        assert server.export(loop).status_code == 200
        report = eventually(lambda: server.report("loop"))
    assert (report["tool_calls"], len(report["live_findings"]), len(report["orders"])) == (5, 1, 1)


def test_a_server_that_starts_while_clickhouse_is_down_stops_an_agent_and_stores_once_it_is_back(
    own_server, scripted, spawn, tmp_path
):
    port = free_port()
    server = own_server("--clickhouse", f"http://{CREDENTIALS}@127.0.0.1:{port}/traces")
    assert f"cannot use ClickHouse at http://127.0.0.1:{port}/traces" in server.log.read_text()
    assert server.call("GET", "/readyz").json()["store"] == "failing"
    work = protobuf(Agent("work").prompt("Fix it.").edit_and_test(2).spans)
    refusals = server.export(work), server.call("GET", "/api/v1/sessions/work")
    assert [refusal.status_code for refusal in refusals] == [503, 503]
    assert not any("secret" in text for text in (server.log.read_text(), *(one.text for one in refusals)))

    assert_a_kill_stops_an_agent(server, scripted, spawn)

    with clickhouse(tmp_path, port):
        eventually(lambda: server.export(work).ok)
        assert server.report("work")["llm_calls"] == 4
        assert server.call("GET", "/readyz").json()["store"] == "ok"

        dsn = f"http://loopstop:hunter2@127.0.0.1:{port}/traces"
        options = ("--port", 0, "--grpc-port", 0, "--data", tmp_path / "other", "--clickhouse", dsn)
        message = complaint(loopstop("serve", *options))
    assert "Authentication failed" in message
    assert "hunter2" not in message


def test_a_clickhouse_that_hangs_keeps_the_server_neither_from_starting_nor_from_stopping(own_server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = own_server("--clickhouse", f"http://127.0.0.1:{silent.getsockname()[1]}")
        server.kill(all=True)
        assert server.export(protobuf(Agent("work").prompt("Go.").loop(1).spans)).status_code == 503
        assert server.stop() == 0
