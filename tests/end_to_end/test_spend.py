import os
import subprocess

import pytest

from loopstop.testing import call, say
from tests.processes import ROOT, eventually, loopstop, python

pytestmark = pytest.mark.fleet

CUSTOMER = """
    import sys
    import loopstop
    from loopstop._internal import link
    from examples.agent import answer

    # On a busy machine, a slow server must not pass for an absent one.
    link.FIRST_WAIT_SECONDS = 60
    loopstop.init(service="shop")
    try:
        with loopstop.session(sys.argv[1], user=sys.argv[2]):
            print(answer(sys.argv[3]))
    except loopstop.BudgetExceeded as spent:
        print(spent.limit)
"""
# The search is exempt, so only a budget can stop it.
POLICY = """
budgets.user.dollars_per_hour = 1
budgets.run.dollars = "off"
prices.gpt-4o-mini = { input = 1000, output = 1000 }
tools.search_web.exempt = true
"""


def test_a_user_is_stopped_across_processes_and_a_restart_until_an_operator_says_otherwise(
    own_server, scripted, tmp_path
):
    policy = tmp_path / "policy.toml"
    policy.write_text(POLICY)
    server = own_server("--policy", policy)
    model = scripted(
        lambda request: say("Hello.") if request.prompt == "Hi." else call("search_web", query="a")
    )

    def run(session, user, prompt="Hi."):
        env = os.environ | model.environment | {"LOOPSTOP_URL": server.url, "LOOPSTOP_POLICY": str(policy)}
        command = [*python(CUSTOMER), session, user, prompt]
        done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-1]

    assert run("first", "ann", "Search for ever.") == "user_dollars_per_hour"
    (order,) = server.get("/kills")
    assert (order["match"]["user"], order["reason"]) == (
        "ann",
        "user ann used up its budget of $1.00 an hour",
    )
    eventually(lambda: "budget_user_dollars_per_hour" in str(server.report("first").get("live_findings")))

    server.stop()
    server.start()
    asked = len(model.requests)
    assert (run("second", "ann"), len(model.requests)) == ("user_dollars_per_hour", asked)
    assert [server.get("/check", user=user)["allow"] for user in ("ann", "bob")] == [False, True]

    def allow(dollars):
        body = {"text": POLICY.replace("hour = 1", f"hour = {dollars}"), "reason": "a launch"}
        assert server.call("PUT", "/api/v1/policy", json=body).ok

    allow(1_000_000)
    eventually(lambda: server.get("/check", user="ann")["allow"])
    # What was spent before the restart still counts, so one small call is enough.
    allow(1)
    run("small", "ann")
    (order,) = eventually(lambda: server.get("/kills"))

    assert loopstop("release", order["id"], "--url", server.url).returncode == 0
    assert run("third", "ann") == "Hello."
    eventually(lambda: server.report("third"))
    assert server.get("/kills") == []
