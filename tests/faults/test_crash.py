import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from loopstop.testing import call
from tests.processes import AGENT, eventually
from tests.traces import Agent, protobuf, stamped

pytestmark = pytest.mark.faults

HEADERS = {"Content-Type": "application/x-protobuf"}


def stored_ids(server, session):
    response = server.call("GET", "/api/v1/spans", params={"session": session})
    groups = ExportTraceServiceRequest.FromString(response.content).resource_spans
    return sorted(span.span_id for group in groups for scope in group.scope_spans for span in scope.spans)


class Sender:
    """Sends healthy work, large spans and small, until an export is not acknowledged."""

    def __init__(self, session):
        self.agent, self.acknowledged = Agent(session).prompt("Read it."), []

    def run(self, url):
        with requests.Session() as http:
            while True:
                for size in (10, 10, 10, 5000):
                    self.agent.step("read", {"page": secrets.token_hex(4)}, secrets.token_hex(size))
                try:
                    if not http.post(f"{url}/v1/traces", protobuf(self.agent.spans), headers=HEADERS).ok:
                        return
                except requests.RequestException:
                    return
                self.acknowledged += [span.span_id for span in self.agent.spans]
                self.agent.spans.clear()


@pytest.mark.parametrize(("how", "exit_code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)])
def test_every_span_that_was_acknowledged_under_load_is_there_once(own_server, how, exit_code):
    server, senders = own_server(), [Sender(f"busy-{number}") for number in range(8)]
    with ThreadPoolExecutor(len(senders)) as threads:
        running = [threads.submit(sender.run, server.url) for sender in senders]
        try:
            eventually(lambda: all(len(sender.acknowledged) >= 64 for sender in senders))
        finally:
            assert server.stop(how) == exit_code
    assert [one.result() for one in running] == [None] * len(senders)
    server.start()
    for sender in senders:
        session, unanswered = sender.agent.session, [span.span_id for span in sender.agent.spans]
        assert set(sender.acknowledged) <= set(stored_ids(server, session))
        server.send(sender.agent.spans)
        every = sorted(sender.acknowledged + unanswered)
        assert stored_ids(server, session) == every
        (listed,) = server.get("/sessions", q=session)
        assert (listed["steps"], server.report(session)["verdict"]) == (len(every), "ok")
    assert server.get("/orders") == []


def test_after_a_crash_loops_and_budgets_carry_on_and_old_findings_stay_old(own_server, tmp_path):
    policy = "breaker.kills = 2\nbudgets.session.tokens = 2000\nbudgets.user.tokens_per_day = 500"
    (tmp_path / "policy.toml").write_text(policy)
    server = own_server("--policy", tmp_path / "policy.toml")

    def now(session):
        return Agent(session).wait(86_400 - 60).prompt("Go.")

    old = now("old")
    old.extra = {"user.id": "ann"}
    old = stamped(old.loop(5, tokens=80).spans, run="old")
    half = stamped(now("half").loop(5).spans, run="half")
    plain = Agent(session=None, plain=True).prompt("Go.").loop(6).spans
    costly = now("costly")
    for page in range(3):
        costly.step("read", {"page": page}, f"Chapter {page}.", tokens=800)
    server.send(old)
    server.send(half[:6] + plain[:3] + costly.spans[:4], service="other")
    (order,) = server.get("/orders")
    server.release(order["id"])
    # A clean stop saves the spend. To count it again would pass the user's budget.
    assert server.stop() == 0
    server.start().stop(signal.SIGKILL)
    server.start()

    server.send(old)
    server.send(half[4:], service="other")
    server.send(plain[3:] + costly.spans[4:], service="other")
    expected = {("half", "repeat"), (plain[0].trace_id.hex(), "repeat"), ("costly", "budget_tokens")}

    def ordered():
        return {(one["match"]["session"], one["detector"]) for one in server.get("/kills")}

    eventually(lambda: ordered() >= expected)
    assert ordered() == expected
    assert server.get("/check", session="old", service="test", agent="agent", user="ann")["allow"]
    assert server.metric('findings_total{action="kill"}') == 3
    assert server.metric('recalls_total{outcome="rebuilt"}') == 4
    assert [one["after_tool_calls"] for one in server.report("half")["live_findings"]] == [5]


def test_the_server_stops_a_real_agent_whose_loop_began_before_a_crash(own_server, scripted, spawn, tmp_path):
    server = own_server()

    def script(request):
        if request.step == 3:
            eventually(lambda: server.get("/sessions") and server.get("/sessions")[0]["steps"] == 6)
            server.stop(signal.SIGKILL)
            server.start()
            eventually(lambda: server.metric("connected_agents"))
        if request.step == 5:
            (order,) = eventually(lambda: server.get("/kills"))
            eventually(lambda: server.acknowledged(order["id"], "received"))
        return call("search_web", query="acme")

    # The agent's own rules find nothing, so the stop is the server's doing.
    (tmp_path / "lax.toml").write_text('[detectors.repeat]\naction = "off"')
    model = scripted(script)
    options = ("--url", server.url, "--policy", tmp_path / "lax.toml")
    agent = spawn("run", *options, "--", *AGENT, env=model.environment)
    _, errors = agent.communicate(timeout=150)
    assert agent.returncode == 3, errors
    assert "search_web ran 5 times" in errors
    assert len(model.requests) in (5, 6)
