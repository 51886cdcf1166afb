from loopstop_detection.policy import PRESETS
from tests.traces import Agent, found, played, policy, report

STRICT, TIGHT = PRESETS["strict"], PRESETS["tight"]


def again_after(others):
    return [("a", {}, "first"), *((f"tool{n}", {}, f"news {n}") for n in range(others)), ("a", {}, "second")]


def test_a_call_within_the_window_stops_whatever_its_result():
    assert found(played(again_after(19), STRICT)) == [("recent_call", 21)]
    assert found(played(again_after(20), STRICT)) == []
    assert found(played(again_after(4), TIGHT)) == [("recent_call", 6)]
    assert found(played(again_after(5), TIGHT)) == []


def test_a_call_in_another_reported_state_is_another_call():
    agent = Agent().prompt("Go.")
    for state in ("empty", "half", "full"):
        agent.extra = {"loopstop.state": state}
        agent.step("pour", {}, "ok")
    assert report(agent, STRICT).verdict == "ok"


def test_strict_limits_a_tools_rate():
    calls = [(f"tool{n % 2}", {"n": n}, f"news {n}") for n in range(22)]
    assert found(played(calls, STRICT)) == [("burst", 21)]


def test_tight_stops_at_the_first_step_with_no_progress():
    calls = [("a", {}, "same"), *again_after(5)[1:-1], ("a", {}, "same")]
    assert found(played(calls, TIGHT)) == [("low_progress", 7)]


def test_tension_follows_its_formula_and_can_stop_a_run():
    rules = policy('budgets.run.steps = 10\ndetectors.tension.action = "kill"')
    tensions = [played([("get", {}, "Error: no")] * times, rules).tension for times in (1, 4)]
    assert tensions == [round(0.2 / 5 + 0.3 / 10, 3), round(0.5 * 3 / 5 + 0.2 * 4 / 5 + 0.3 * 4 / 10, 3)]
    assert ("tension", 5) in found(played([("get", {}, "Error: no")] * 5, rules))


def test_tension_falls_with_progress():
    assert played([("a", {}, "same")] * 4).tension > 0.3
    assert played([("a", {}, "same")] * 4 + [("b", {}, "news")]).tension < 0.01
