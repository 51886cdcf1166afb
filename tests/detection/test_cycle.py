import random

import pytest

from tests.traces import Agent, found, played, report


def reads(*names):
    return [("read", {"path": name}, f"text of {name}") for name in names]


@pytest.mark.parametrize(("period", "stopped_after"), [(2, 9), (3, 10), (7, 22), (30, 91)])
def test_a_cycle_of_any_period_is_found(period, stopped_after):
    assert found(played(reads(*range(period)) * 6)) == [("cycle", stopped_after)]


def test_old_calls_in_any_order_are_a_cycle():
    calls = reads(*"abcd")
    assert found(played(calls + random.Random(1).choices(calls, k=12)))[0][0] == "cycle"


def test_edit_and_revert_is_a_cycle():
    lap = [
        ("set", {"fast": True}, "ok"),
        ("test", {}, "A fails"),
        ("set", {"fast": False}, "ok"),
        ("test", {}, "B fails"),
    ]
    (finding,) = played(lap * 5).findings
    assert (
        finding.message == "the agent went round 4 earlier calls of set and test for 9 steps with nothing new"
    )
    assert finding.last_progress.number == 8


def test_being_stuck_adds_up_across_tools():
    calls = [(tool, {"url": "/a"}, "Error: 403") for tool in ("get", "fetch", "browse") for _ in range(3)]
    assert played(calls).verdict == "kill"


def test_going_over_many_old_files_twice_is_no_cycle():
    assert found(played(reads(*range(40)) * 3)) == []


def test_the_same_helpers_around_each_new_item_are_no_cycle():
    helpers = [("log_in", {}, "ok"), ("open_form", {}, "ok"), ("save", {}, "ok")]
    assert found(played(call for item in range(30) for call in [*helpers, ("fill", {"n": item}, "ok")])) == []


def test_a_round_of_polls_with_a_wait_between_rounds_is_pacing():
    agent = Agent().prompt("Wait for the jobs.")
    for _ in range(12):
        for job in range(4):
            agent.step("status", {"job": job}, "running")
        agent.step("sleep", {}, "", seconds=15)
    assert report(agent).verdict == "ok"


def test_a_repeated_batch_gets_longer_and_is_stopped_too():
    agent = Agent().prompt("Look.")
    for _ in range(15):
        for call_id, path in zip(
            agent.reply(calls=[("read", {"path": p}) for p in "abc"]), "abc", strict=True
        ):
            agent.tool("read", {"path": path}, f"text of {path}", call_id)
    assert [(finding.detector, finding.after_llm_calls) for finding in report(agent).findings] == [
        ("cycle", 11)
    ]
