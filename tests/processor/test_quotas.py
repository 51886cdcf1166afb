import heapq
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopstop_detection.quotas import ASK_AGAIN_SECONDS, QuotaRequest
from loopstop_processor import quotas
from loopstop_processor.quotas import Quotas


def ask(counted, session, now, calls=100, waits=False, tool="search", process="p"):
    request = QuotaRequest(tool=tool, calls=calls, seconds=60, session=session, process=process, waits=waits)
    return counted.ask(request, now)


def granted(counted, sessions, now=0.0, **options):
    return Counter(session for session in sessions if not ask(counted, session, now, **options).retry_after)


@pytest.mark.parametrize(("loops", "each", "left"), [(1, {80}, 20), (2, {44, 45}, 11), (5, {19}, 5)])
def test_sessions_that_ask_without_pause_leave_room_for_others(loops, each, left):
    counted = Quotas()
    assert set(granted(counted, [f"loop {n}" for n in range(loops)] * 200).values()) == each
    assert granted(counted, [f"healthy {n}" for n in range(50)]).total() == left


@given(
    st.integers(1, 12),
    st.lists(st.tuples(st.sampled_from("abcd"), st.floats(0, 20), st.booleans()), min_size=20),
)
def test_no_window_holds_more_than_the_limit(calls, askers):
    counted, now, starts = Quotas(), 0.0, []
    for session, pause, waits in askers:
        now += pause
        if not ask(counted, session, now, calls, waits).retry_after:
            starts.append(now)
    assert all(earlier + 60 <= later for earlier, later in zip(starts, starts[calls:], strict=False))


def test_a_healthy_session_is_never_refused_beside_a_loop_which_gets_the_rest():
    counted, got = Quotas(), Counter()
    for tick in range(6000):
        got += granted(counted, ["loop", *["healthy"] * (tick % 50 == 49)], tick / 10)
    assert got["healthy"] == 120
    assert got["loop"] >= 700


def test_a_refusal_says_when_there_will_be_room():
    counted = Quotas()
    for second in range(10):
        ask(counted, f"session {second}", second, calls=10)
    assert ask(counted, "late", 20, calls=10).retry_after == 40
    assert [ask(counted, "late", now, calls=10).retry_after for now in (59, 60)] == [1, 0]


@pytest.mark.parametrize("calls", [1, 2, 10])
def test_those_who_wait_take_turns_though_one_asks_a_hundred_times_as_often(calls):
    counted, got = Quotas(), Counter()
    due = [(0.0, "eager"), *((0.01, f"patient {n}") for n in range(3))]
    while due[0][0] < 1200:
        now, session = heapq.heappop(due)
        seconds = ask(counted, session, now, calls, waits=True).retry_after
        got[session] += not seconds
        pause = 0.05 if session == "eager" else min(seconds, ASK_AGAIN_SECONDS) + 0.2
        heapq.heappush(due, (now + pause, session))
    assert min(got.values()) >= 3 * calls, got


def test_callers_that_gave_up_waiting_do_not_keep_the_quota_idle():
    counted = Quotas()
    got = sum(not ask(counted, f"once {n}", n / 5, calls=10, waits=True).retry_after for n in range(3000))
    assert got >= 95


def test_a_limit_that_is_being_changed_is_still_one_count_and_other_tools_have_their_own():
    counted = Quotas()
    assert granted(counted, "abc", calls=2).total() == 2
    assert granted(counted, "def", calls=3).total() == 1
    assert granted(counted, "def", calls=3, tool="fetch").total() == 3


def test_processes_are_counted_until_they_fall_silent():
    counted = Quotas()
    asked = [("a", 0), ("b", 30), ("b", 31), ("b", 61)]
    assert [ask(counted, "s", now, process=process).processes for process, now in asked] == [1, 2, 2, 1]


def test_the_idlest_quota_is_forgotten_when_memory_is_used_up(monkeypatch):
    monkeypatch.setattr(quotas, "MAX_REMEMBERED", 50)
    counted = Quotas()
    assert granted(counted, "ab", calls=1, tool="idle").total() == 1
    granted(counted, ["busy"] * 48)
    assert granted(counted, "b", calls=1, tool="idle").total() == 1
