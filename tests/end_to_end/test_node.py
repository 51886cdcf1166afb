import os
import subprocess
from dataclasses import replace

import pytest

from loopstop.testing import call, say
from tests.processes import ROOT, Server, eventually, free_port

pytestmark = pytest.mark.node

TOKEN = "the-secret-of-the-node-agent"
HEALTHY = [*(call("search_web", query=query) for query in ("Acme revenue", "Initech staff")), say("Unknown.")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    tokens = {"LOOPSTOP_TOKEN": "the-secret-of-the-operator", "LOOPSTOP_AGENT_TOKENS": f"node:{TOKEN}"}
    running = Server(folder, env=tokens).start()
    running.http.headers["Authorization"] = f"Bearer {tokens['LOOPSTOP_TOKEN']}"
    yield running
    assert running.stop() == 0


@pytest.fixture
def node(server, session_id):
    started = []

    def start(model, **environment):
        env = (
            os.environ
            | model.environment
            | {"LOOPSTOP_URL": server.url, "LOOPSTOP_TOKEN": TOKEN}
            | environment
        )
        command = ["node", ROOT / "examples" / "node" / "agent.js", "--session", session_id, "--user", "ann"]
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(command, env=env, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def ended(process):
    out, err = process.communicate(timeout=120)
    return process.returncode, out, err


def test_healthy_work_finishes_and_is_on_record(server, node, scripted, session_id):
    model = scripted(HEALTHY)
    code, out, _ = ended(node(model))
    assert (code, out.splitlines()[-1]) == (0, "Unknown.")
    report = eventually(lambda: (made := server.report(session_id)).get("llm_calls") == 3 and made)
    assert (report["verdict"], report["tool_calls"]) == ("ok", 2)
    assert (report["input_tokens"], report["output_tokens"]) == (model.input_tokens, model.output_tokens)


def test_a_loop_is_stopped(node, scripted):
    code, _, err = ended(node(scripted([replace(call("search_web", query="Acme"), seconds=0.1)])))
    assert code == 3
    assert "Loopstop stopped this agent: search_web ran 5 times with the same arguments and result" in err


@pytest.mark.parametrize("field", ["session", "service", "agent", "user"])
def test_an_operators_kill_stops_it_before_its_next_tool(server, node, scripted, session_id, field):
    who, orders = {"session": session_id, "service": "node-agent", "agent": "researcher", "user": "ann"}, []

    def kill_meanwhile(request):
        orders.append(server.kill("a drill", **{field: who[field]}))
        return call("search_web", query="Acme")

    code, out, err = ended(node(scripted(kill_meanwhile)))
    for order in orders:
        server.release(order)
    assert (code, out, len(orders)) == (3, "", 1)
    assert "Loopstop stopped this agent: a drill" in err


@pytest.mark.parametrize(("decision", "outcome"), [("approve", 0), ("kill", 3)])
def test_a_paused_agent_waits_for_a_person(server, node, scripted, session_id, decision, outcome):
    orders = []

    def pause_meanwhile(request):
        if not orders:
            body = {"match": {"session": session_id}, "reason": "a second look"}
            orders.append(server.call("POST", "/api/v1/pauses", json=body).json()["id"])
        return HEALTHY[request.step]

    model = scripted(pause_meanwhile)
    agent = node(model)
    assert (agent.stderr.readline(), len(model.requests)) == (
        "Loopstop paused this agent: a second look\n",
        1,
    )
    if decision == "approve":
        assert server.call("POST", f"/api/v1/pauses/{orders[0]}/approval", json={}).ok
    else:
        server.kill(session=session_id)
    assert (ended(agent)[0], len(model.requests)) == (outcome, 1 if outcome else 3)


@pytest.mark.parametrize("fault", ["LOOPSTOP_URL", "LOOPSTOP_TOKEN"])
def test_it_goes_on_with_one_warning_when_the_server_cannot_be_asked(node, scripted, fault):
    code, out, err = ended(node(scripted(HEALTHY), **{fault: f"http://127.0.0.1:{free_port()}"}))
    assert (code, out.splitlines()[-1], err.count("Loopstop cannot be asked")) == (0, "Unknown.", 1)
