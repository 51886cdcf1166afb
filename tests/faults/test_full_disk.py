import resource
import secrets
import signal
from contextlib import contextmanager

import pytest

from loopstop.testing import call
from tests.processes import AGENT, eventually
from tests.traces import Agent, protobuf, stamped

pytestmark = [
    pytest.mark.faults,
    pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux can limit a running process"),
]


@contextmanager
def full_disk(server):
    """No file of the server's can be written past its first pages, which leaves room for its log alone."""
    before = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (16_384, before[1]))
    try:
        yield
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)


def test_on_a_full_disk_senders_get_503_and_kills_go_on_and_all_is_saved_once_there_is_room(
    own_server, scripted, spawn, tmp_path
):
    (tmp_path / "policy.toml").write_text("budgets.user.tokens_per_hour = 100")
    server = own_server("--policy", tmp_path / "policy.toml")
    mistaken = server.kill(user="innocent")
    looping, spending = Agent("looping").prompt(secrets.token_hex(50_000)).loop(5), Agent("spending")
    spending.wait(86_400 - 5).reply("Done.", tokens=500, **{"user.id": "ann"})
    body = protobuf(stamped(looping.spans) + spending.spans)

    def script(request):
        if request.step == 2:
            server.kill("a drill", service="drilled")
        return call("search_web", query=f"page {request.step}")

    def state():
        orders = server.get("/orders")
        return {one["detector"] or one["reason"]: one["is_saved"] for one in orders}

    with full_disk(server):
        assert server.export(body).status_code == 503
        model = scripted(script)
        agent = spawn("run", "--url", server.url, "--service", "drilled", "--", *AGENT, env=model.environment)
        assert "Loopstop stopped this agent: a drill" in agent.communicate(timeout=60)[1]
        server.release(mistaken)
        unsaved = dict.fromkeys(("repeat", "budget_user_tokens_per_hour", "a drill"), False)
        eventually(lambda: state() == unsaved)
        assert server.get("/check", user="innocent")["allow"]
        assert (server.metric("unsaved_orders"), server.metric("unanswered_bytes")) == (4, 0)
    eventually(lambda: server.metric("unsaved_orders") == 0 and server.export(body).ok)

    server.stop(signal.SIGKILL)
    server.start()
    assert state() == dict.fromkeys(unsaved, True)
    assert sorted(entry["action"] for entry in server.get("/audit") if entry["order"]) == [
        *["kill"] * 4,
        "release",
    ]
    report = server.report("looping")
    assert (report["spans"], len(report["live_findings"]), len(report["orders"])) == (10, 1, 1)
