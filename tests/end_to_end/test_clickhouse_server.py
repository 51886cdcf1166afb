import subprocess
import sys
from contextlib import contextmanager

from tests.clickhouse_front import CREDENTIALS
from tests.processes import ROOT, eventually, free_port
from tests.traces import Agent, protobuf, stamped


@contextmanager
def clickhouse(folder, port):
    command = [sys.executable, "-m", "tests.clickhouse_front", folder, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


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
