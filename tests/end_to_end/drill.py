"""One kill of one real agent, for tests of what else may be going wrong at the time."""

import threading

from loopstop.testing import call
from tests.processes import AGENT, eventually


def assert_a_kill_stops_an_agent(server, scripted, spawn):
    ordered = threading.Event()

    def script(request):
        if request.step == 2:
            ordered.wait(60)
        return call("search_web", query=f"page {request.step}")

    model = scripted(script)
    options = ("--url", server.url, "--service", "drilled")
    agent = spawn("run", *options, "--", *AGENT, env=model.environment)
    eventually(lambda: len(model.requests) == 3)
    order = server.kill("a drill", service="drilled")
    eventually(lambda: server.acknowledged(order, "received"))
    ordered.set()
    _, errors = agent.communicate(timeout=60)
    assert (agent.returncode, len(model.requests)) == (3, 3)
    assert "Loopstop stopped this agent: a drill" in errors
    eventually(lambda: server.acknowledged(order, "stopped"))
