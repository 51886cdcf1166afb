import re

import pytest

from loopstop_detection.policy import Policy, PolicyError, parse_policy
from tests.processes import ROOT
from tests.traces import Agent, found, played, policy, report


def test_a_policy_sets_thresholds_and_actions():
    loop = Agent().prompt("Go.").loop(3)
    rules = parse_policy(b'[detectors.repeat]\ntimes = 3\naction = "warn"')
    made = report(loop, rules)
    assert (made.verdict, made.findings[0].policy) == ("warn", rules.hash)
    assert rules.hash != Policy().hash
    assert report(loop.loop(9), parse_policy(b'[detectors.repeat]\naction = "off"')).verdict == "ok"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(encoding):
    assert parse_policy("[pacing]\r\nseconds = 3\r\n".encode(encoding)).pacing.seconds == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[detectors.repeat]\ntmies = 3", "unknown key detectors.repeat.tmies (the nearest is times)"),
        (b"[tools.x]\npoll = true", "unknown key tools.x.poll (the nearest is polls)"),
        (
            b"[detectors.repeat]\ntimes = 1",
            "detectors.repeat.times: Input should be greater than or equal to 2",
        ),
        (b"max_steps = 3", "unknown key max_steps (the nearest is budgets.run.steps or "),
        (
            b"[agents.a.budgets.run]\ndolars = 3",
            "unknown key agents.a.budgets.run.dolars (the nearest is dollars)",
        ),
        (b"extends = 'lax'", "extends: lax is no preset (default, strict, tight)"),
        (b"budgets.run.steps = 'of'", 'budgets.run.steps: Input should be a valid integer, or "off"'),
        (b"tools.x.budgets.user.sessions = 1", "tools.x.budgets.user can be set only for a service"),
        (
            b"tools.x.budgets.run.tokens = 1",
            "tools.x.budgets.run.tokens is not a budget that a tool can have",
        ),
        (b"budgets = 3", "budgets must be a table"),
        (b"mode = ", "it is not valid TOML"),
        (b"mode = '\xff'", "it is not UTF-8"),
    ],
)
def test_a_mistake_is_named(content, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        parse_policy(content)


def test_the_defaults_in_the_manual_are_the_defaults():
    shown = re.search(r"```toml\n(.*?)```", (ROOT / "docs" / "policy.md").read_text(), re.DOTALL)
    assert parse_policy(shown.group(1).encode()) == Policy()


def test_every_example_in_the_manual_is_valid():
    examples = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / "policy.md").read_text(), re.DOTALL)
    assert len({policy(example).hash for example in examples}) == len(examples) > 1


def test_a_file_may_extend_a_preset_and_switch_a_limit_off():
    run = policy('extends = "strict"\nbudgets.run.steps = "off"').budgets.run
    assert (run.steps, run.tool_calls) == (None, 50)


def test_a_tools_override_beats_an_agents_which_beats_a_services():
    layers = ("services.test", "agents.agent", "tools.get")
    loop = [("get", {}, "same")] * 30
    for depth, times in enumerate((5, 8, 12, 20)):
        text = "\n".join(
            f"{layer}.detectors.repeat.times = {n}"
            for layer, n in zip(layers[:depth], (8, 12, 20), strict=False)
        )
        assert found(played(loop, policy(text))) == [("repeat", times)]


def test_an_override_keeps_what_it_does_not_name_and_may_switch_a_detector_on():
    rules = policy('detectors.repeat.times = 3\ntools.get.detectors.repeat.action = "warn"')
    assert found(played([("get", {}, "same")] * 3, rules)) == [("repeat", 3)]
    rules = policy('tools.pay.detectors.recent_call.action = "kill"')
    assert found(played([("get", {}, "a"), ("get", {}, "b"), ("pay", {}, "c"), ("pay", {}, "d")], rules)) == [
        ("recent_call", 4)
    ]


def test_an_exempt_agent_is_held_to_its_budgets_alone():
    rules = policy("[agents.agent]\nexempt = true\nbudgets.run.steps = 20")
    assert found(played([("get", {}, "same")] * 30, rules)) == [("budget_steps", 20)]


def test_a_service_may_be_observed_while_others_are_enforced():
    loop = [("get", {}, "same")] * 5
    assert not played(loop, policy('services.test.mode = "observe"')).findings[0].stops
    assert played(loop, policy('services.other.mode = "observe"')).findings[0].stops
