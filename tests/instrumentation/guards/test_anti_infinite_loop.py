import subprocess
from dataclasses import dataclass

import pytest

from loopstop import AntiInfiniteLoop
from loopstop_detection.policy import PRESETS
from tests.processes import python


@dataclass
class Plan:
    done: set


def test_its_numbers_are_those_of_tight():
    guard, tight = AntiInfiniteLoop(), PRESETS["tight"]
    run = tight.budgets.run
    assert (guard.max_steps, guard.max_retries, guard.max_time_seconds) == (
        run.steps,
        run.retries,
        run.seconds,
    )
    assert guard.progress_threshold == tight.detectors.low_progress.under


@pytest.mark.parametrize("steps", [0, 10, 2000])
def test_it_allows_max_steps_and_no_more(steps):
    guard = AntiInfiniteLoop(max_steps=steps)
    assert all(guard.track_action(f"step {n}") for n in range(steps))
    assert guard.reason is None
    assert not guard.track_action("one more")
    assert f"budget of {steps:,}" in guard.reason


@pytest.mark.parametrize(
    ("first", "again"), [("a", "a"), ({"x": 1, "y": 2}, {"y": 2, "x": 1}), ({1, 2}, {2, 1}), (None, None)]
)
def test_an_action_among_the_last_five_is_refused(first, again):
    guard = AntiInfiniteLoop()
    assert all(map(guard.track_action, [first, "b", "c", "d", "e"]))
    assert not guard.track_action(again)
    assert "one of the last 5" in guard.reason


def test_an_older_action_may_come_again_and_so_may_one_that_made_progress():
    guard = AntiInfiniteLoop()
    assert all(map(guard.track_action, "abcdefa"))
    assert guard.check_progress({"rows": 1}, {"rows": 2})
    assert guard.track_action("a")


def test_a_failed_action_may_be_retried_max_retries_times():
    guard = AntiInfiniteLoop()
    assert [guard.track_action("fetch", retry=n > 0) for n in range(5)] == [True] * 4 + [False]
    assert "3 retries" in guard.reason


@pytest.mark.parametrize(
    ("before", "after", "goes_on"),
    [
        ({}, {"a": None}, True),
        ({"page": 100}, {"page": 101}, True),
        ({"status": "queued"}, {"status": "running"}, True),
        ({"loss": 0.5}, {"loss": 0.45}, True),
        ({"todo": {"a": 1, "b": 2}}, {"todo": {"a": 1}}, True),
        ({"found": [1]}, {"found": [1, 2]}, True),
        (Plan({"a"}), Plan({"a", "b"}), True),
        ({"rows": list(range(20_000))}, {"rows": list(range(20_001))}, True),
        (0.2, 0.3, True),
        ({}, {}, False),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, False),
        ({"a": 1, "b": 2}, {"a": 1}, False),
        ({"loss": 0.5}, {"loss": 0.49}, False),
        ({"status": "Not  yet"}, {"status": "not yet"}, False),
        ({"attempt": 1, "timestamp": 1.5}, {"attempt": 2, "timestamp": 9.5}, False),
        (Plan({"a"}), Plan({"a"}), False),
        ({"rows": list(range(20_000))}, {"rows": list(range(20_000))}, False),
        (0.2, 0.29, False),
        (9, 1, False),
        (0.2, float("nan"), False),
    ],
)
def test_progress_is_a_new_key_a_significant_change_or_a_gain(before, after, goes_on):
    guard = AntiInfiniteLoop()
    assert guard.check_progress(before, after) is goes_on
    assert goes_on or "under the least allowed of 0.1" in guard.reason


def test_its_limits_may_be_set_after_it_is_made():
    guard = AntiInfiniteLoop()
    assert not guard.time_exceeded()
    guard.progress_threshold = 0.01
    assert guard.check_progress(0.2, 0.22)
    guard.max_time_seconds = 0
    assert (guard.time_exceeded(), guard.track_action("a")) == (True, False)
    assert "0 seconds" in guard.reason


@pytest.mark.parametrize(
    "limit", [{"max_steps": -1}, {"max_retries": 1.5}, {"max_time_seconds": "5"}, {"progress_threshold": 0}]
)
def test_a_limit_that_cannot_work_is_named(limit):
    with pytest.raises(ValueError, match=next(iter(limit))):
        AntiInfiniteLoop(**limit)


def test_the_plain_guards_start_nothing_and_importing_them_is_light():
    probe = python("""
        import sys, threading, loopstop, loopstop.testing
        assert not {"pydantic", "opentelemetry", "loopstop_detection"} & set(sys.modules)
        used = []
        sys.addaudithook(lambda name, _: name.startswith(("socket.", "_thread.start")) and used.append(name))
        guard = loopstop.AntiInfiniteLoop()
        print(guard.track_action("a"), guard.track_action("a"), guard.check_progress(0, 1))
        loopstop.sanitise("Search again."), loopstop.prompt_rules()
        print(used, threading.active_count())
    """)
    assert subprocess.check_output(probe, text=True) == "True False True\n[] 1\n"
