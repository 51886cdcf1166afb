import time

import pytest

from tests.processes import eventually
from tests.traces import Agent, stamped

pytestmark = pytest.mark.fleet

LOOPED = "killed: search ran 5 times with the same arguments and result"
BLOCKED = "killed: the circuit breaker of jobs is open, because "


def blocks(server):
    return [order for order in server.get("/orders") if order["effect"] == "block"]


def held(server):
    """The open breaker, once an agent has it."""
    (order,) = eventually(lambda: len(found := blocks(server)) == 1 and found)
    eventually(lambda: server.acknowledged(order["id"], "received"))
    return order


def send_run(server, session, loops, age=0):
    agent = Agent(session)
    agent.clock.now = time.time() - age
    server.send(stamped(agent.prompt("Go.").loop(loops).spans, run=f"run of {session}"), service="jobs")


@pytest.mark.parametrize("job", [{}, {"session": "nightly"}], ids=["with no id", "under one id"])
def test_a_job_that_is_restarted_after_each_kill_is_blocked_and_work_under_way_is_not(fleet_under, job):
    fleet = fleet_under("breaker.cooldown_seconds = 600")
    worker = fleet.at_work(fleet.worker("jobs"), "Slow down", session="healthy")
    assert [worker.do(f"Loop {word}", **job) for word in "abcde"] == [LOOPED] * 5
    order = held(fleet.server)
    assert worker.do("Loop f", **job) == BLOCKED + "5 of its 6 runs in the last 300 s were killed"
    elsewhere = fleet.worker("jobs")
    assert elsewhere.do("Loop g", awaited=True, **job).startswith(BLOCKED)
    assert (fleet.requests("Loop f"), fleet.requests("Loop g")) == (0, 0)
    fleet.go["Slow down"].set()
    assert (worker.outcome(), elsewhere.do("Greet", session="healthy")) == ("Done.", "Done.")

    fleet.server.stop()
    assert [one["id"] for one in blocks(fleet.server.start())] == [order["id"]]
    fleet.command("release", order["id"])
    eventually(lambda: elsewhere.do("Greet") == "Done.")


def test_a_breaker_lets_one_trial_through_opens_again_if_it_loops_and_closes_if_not(fleet_under):
    fleet = fleet_under("breaker = { kills = 1, cooldown_seconds = 0.5 }")
    worker = fleet.worker("jobs")
    assert worker.do("Loop") == LOOPED
    first = held(fleet.server)
    eventually(lambda: worker.do("Loop again") == LOOPED)
    eventually(lambda: first["id"] not in [order["id"] for order in blocks(fleet.server)])
    assert held(fleet.server)["reason"].endswith("its trial was killed too")

    time.sleep(1)  # The cooldown, which has doubled.
    fleet.at_work(worker, "Slow trial")
    assert worker.do("Greet").startswith(BLOCKED)
    fleet.go["Slow trial"].set()
    assert worker.outcome() == "Done."
    eventually(lambda: not blocks(fleet.server) and worker.do("Greet") == "Done.")
    logged = [entry["action"] for entry in fleet.server.get("/audit") if entry["author"] == "breaker"]
    assert logged[::-1] == ["block", "trial", "block", "release", "trial", "release"]
    told = [one["type"] for one in fleet.server.get("/notices") if one["by"] == "breaker"]
    assert told == ["block", "block", "release", "release"]


@pytest.mark.parametrize(("policy", "opens"), [("", False), ("breaker.share = 0", True)])
def test_by_default_the_kills_must_be_most_of_the_runs(fleet_under, policy, opens):
    server = fleet_under(policy).server
    for number in range(10):
        send_run(server, f"s{number}", loops=1 if number < 5 else 5)
    assert (len(server.get("/kills")), bool(blocks(server))) == (5, opens)
    send_run(server, "one more", loops=5)
    asked = {"session": "new", "service": "jobs", "agent": "agent"}
    assert not server.get("/check", **asked)["allow"]
    for other in ({"session": "s0"}, {"agent": "another"}, {"service": "another"}):
        assert server.get("/check", **asked | other)["allow"]
    server.call("POST", "/api/v1/exemptions", json={"match": {"service": "jobs"}, "reason": "it is wrong"})
    assert server.get("/check", **asked)["allow"]


def test_old_recordings_open_no_breaker_and_one_that_nobody_tries_closes(fleet_under):
    server = fleet_under("breaker = { kills = 1, seconds = 2, cooldown_seconds = 0.1 }").server
    send_run(server, "yesterday's", loops=5, age=86_400)
    assert [entry["action"] for entry in server.get("/audit")] == ["kill"]
    send_run(server, "today's", loops=5)
    eventually(lambda: server.get("/audit", limit=1)[0]["reason"] == "no session came to try it")
    assert blocks(server) == []
