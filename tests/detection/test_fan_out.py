import json

import pytest

from loopstop_detection.policy import PRESETS
from tests.traces import DEFAULT, Agent, report

ITEMS = json.dumps({"items": [{"name": f"item {n}"} for n in range(400)]})


def fanned(each, result=ITEMS, times=150, policy=DEFAULT):
    agent = Agent().prompt("Go.").step("list", {}, result)
    for n in range(times):
        each(agent, n)
    return report(agent, policy)


def summarise(agent, n):
    agent.colleague("agent").prompt(f"Summarise item {n}").reply(f"Summary {n}")


def delegate(agent, n):
    agent.reply(calls=[("ask", {"task": f"Look into item {n}"})])
    agent.colleague("worker").prompt(f"Look into item {n}").reply(calls=[("wait", {})])


@pytest.mark.parametrize(
    ("each", "what"),
    [
        (summarise, "model calls"),
        (lambda agent, n: agent.step("get", {"n": n}, f"detail {n}"), "tool calls"),
        (delegate, "sub-agents"),
    ],
)
def test_a_long_list_that_sets_off_as_many_calls_warns(each, what):
    made = fanned(each)
    assert (made.verdict, [finding.message for finding in made.findings]) == (
        "warn",
        [f"one result of list, with 400 items, set off 100 {what}"],
    )


def test_one_reply_with_hundreds_of_calls_warns_before_they_run():
    agent = Agent().prompt("Go.")
    agent.reply(calls=[("get", {"n": n}) for n in range(300)])
    assert [finding.message for finding in report(agent).findings] == ["one reply asked for 300 tool calls"]


def test_a_list_that_is_only_read_and_a_long_run_after_a_long_file_are_spared():
    assert fanned(summarise, times=20).verdict == "ok"
    assert fanned(lambda agent, n: agent.step("edit", {"n": n}, "ok"), result="line\n" * 400).verdict == "ok"


def test_the_strict_preset_pauses():
    assert fanned(summarise, times=22, policy=PRESETS["strict"]).verdict == "pause"
