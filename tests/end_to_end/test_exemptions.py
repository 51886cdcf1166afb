import pytest

import loopstop
from loopstop.testing import call, say
from tests import processes
from tests.instrumentation.conftest import HandWrittenAgent
from tests.processes import AGENT, complaint, eventually
from tests.traces import Agent

pytestmark = pytest.mark.fleet

LOOP = [call("search_web", query="acme")] * 12 + [say("I give up.")]


def command(server, *arguments):
    done = processes.loopstop(*arguments, "--url", server.url)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()[-1]


def test_observing_a_service_beats_its_own_policy_and_outlasts_a_restart(own_server, scripted):
    server = own_server()
    order = command(server, "observe", "--service", "billing", "--for", "1h")
    server.stop()
    server.start()

    def run(service):
        options = ("--url", server.url, "--service", service, "--policy", "strict")
        return processes.loopstop("run", *options, "--", *AGENT, env=scripted(LOOP).environment)

    spared = run("billing")
    assert (spared.returncode, "would have stopped" in spared.stderr, server.get("/kills")) == (0, True, [])
    assert run("support").returncode == 3
    assert server.call("DELETE", f"/api/v1/kills/{order}").status_code == 404
    command(server, "release", order)
    assert run("billing").returncode == 3
    assert [one["action"] for one in server.get("/audit") if one["order"]["id"] == order] == [
        "release",
        "exempt",
    ]


def test_an_exempted_session_goes_on_from_its_kill_but_obeys_an_operator(
    server, scripted, session_id, recorded
):
    loopstop.init(url=server.url)
    looping = HandWrittenAgent(scripted(LOOP))
    with loopstop.session(session_id):
        with pytest.raises(loopstop.AgentKilled):
            looping.ask()
        eventually(lambda: not server.get("/check", session=session_id)["allow"])
        order = command(server, "exempt", session_id)
        eventually(lambda: server.get(f"/exemptions/{order}")["acknowledgements"])
        assert (looping.go_on(), server.get("/check", session=session_id)["allow"]) == ("I give up.", True)

        kill = server.kill(session=session_id)
        eventually(lambda: server.acknowledged(kill, "received"))
        with pytest.raises(loopstop.AgentKilled):
            looping.ask("Something else.")
    command(server, "release", session_id)
    assert [one["id"] for one in server.get("/exemptions")] == [order]
    command(server, "release", session_id)
    assert server.get("/exemptions") == []


def test_an_exemption_lifts_the_budget_of_a_session_with_tools_only(server, session_id, recorded, tmp_path):
    order = command(server, "exempt", session_id, "--for", "10m")
    loopstop.init(url=server.url, policy="strict", record=tmp_path / "trace.pb")
    read = loopstop.tool(lambda page: f"Page {page}")
    with loopstop.session(session_id):
        assert len([read(page) for page in range(9)]) == 9
    command(server, "release", order)
    assert [(one.tool_calls, one.interventions.calls_refused) for one in recorded()] == [(9, 0)]


def test_another_senders_loop_is_reported_and_not_denied(server, session_id):
    order = command(server, "exempt", session_id)
    server.send(Agent(session_id).prompt("Find it.").loop(7).spans)
    eventually(lambda: server.report(session_id).get("live_findings"))
    command(server, "release", order)
    assert server.get("/check", session=session_id)["allow"]


def test_a_kill_may_expire(server, session_id):
    command(server, "kill", session_id, "--for", "0.2s", "--reason", "a test")
    eventually(lambda: server.get("/check", session=session_id)["allow"])
    assert server.get("/audit", limit=1)[0]["order"]["match"]["session"] == session_id


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["observe"], "say whom"),
        (["observe", "--all", "--for", "soon"], "such as 90s"),
        (["exempt", ""], "session"),
    ],
)
def test_a_mistake_changes_nothing(server, arguments, cause):
    assert cause in complaint(processes.loopstop(*arguments, "--url", server.url))
    assert server.get("/exemptions") == []
