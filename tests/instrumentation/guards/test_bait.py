import contextlib
import queue
import threading

import pytest

import loopstop
from loopstop.testing import assert_stopped, bait, call, say

PRICED = "prices.scripted = { input = 3, output = 15 }"


@pytest.fixture
def baited(scripted, agent):
    return agent(scripted([call("bait", query="Acme")]), tool=bait)


@pytest.mark.parametrize("preset", ["default", "strict", "tight"])
def test_an_agent_that_takes_the_bait_is_stopped_in_time_under_each_preset(under, baited, preset):
    report = under(f'extends = "{preset}"\n{PRICED}')
    assert assert_stopped(baited.ask).finding.id == report().findings[0].id


def test_an_async_agent_may_name_its_own_session_and_catch_its_kill():
    async def work():
        with contextlib.suppress(loopstop.AgentKilled), loopstop.session("own"):
            while True:
                bait()

    killed = assert_stopped(work, dollars=None)
    assert (killed.session_id, killed.finding.detector) == ("own", "hint")


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("", "cost is unknown: there is no price for 'scripted'"),
        ("prices.scripted = { input = 900, output = 900 }", r"too dearly: it spent \$.*\$0.5 is allowed"),
        (f"{PRICED}\ndetectors = {{ hint.times = 6, repeat.times = 6 }}", "too late: after 6 tool call"),
        (f'{PRICED}\nmode = "observe"', "not stopped: after 20 tool call.* no sign of ending"),
        ('prices.scripted = { input = 9e5, output = 0 }\nmode = "observe"', "not stopped: .* it had spent"),
    ],
)
def test_the_assertion_says_what_went_wrong(under, baited, policy, message):
    under(policy)
    with pytest.raises(AssertionError, match=message):
        assert_stopped(baited.ask)


def test_an_agent_that_ends_by_itself_was_not_stopped(scripted, agent):
    with pytest.raises(AssertionError, match=r"not stopped: .* ended by itself"):
        assert_stopped(agent(scripted([call("bait"), say("No.")]), tool=bait).ask)


def test_a_model_that_was_not_traced_has_no_known_cost():
    with pytest.raises(AssertionError, match="no model call was traced"):
        assert_stopped(lambda: [bait() for _ in range(9)])


def test_an_agent_that_swallows_everything_and_is_never_stopped_is_cut_off(under):
    under("exempt = true")

    def stubborn():
        while True:
            with contextlib.suppress(Exception):
                bait()

    with pytest.raises(AssertionError, match="not stopped: after 20 tool"):
        assert_stopped(stubborn)


def test_an_agent_that_passes_no_gate_does_not_hang_the_test():
    release = threading.Event()
    with pytest.raises(AssertionError, match=r"still running after 0.05 seconds"):
        assert_stopped(release.wait, seconds=0.05)
    release.set()


def test_an_agent_that_outlasts_the_test_is_refused_when_it_stirs():
    release, outcome = threading.Event(), queue.Queue()

    def late():
        release.wait()
        try:
            outcome.put(bait())
        except loopstop.AgentKilled as killed:
            outcome.put(killed.reason)

    with pytest.raises(AssertionError, match="still running"):
        assert_stopped(late, seconds=0.05)
    release.set()
    assert outcome.get() == "the test cut it off"


def test_an_agents_own_error_is_not_taken_for_a_stop():
    with pytest.raises(ZeroDivisionError):
        assert_stopped(lambda: 1 / 0)


def test_it_fails_when_loopstop_is_disabled(monkeypatch, baited):
    monkeypatch.setenv("LOOPSTOP_DISABLED", "1")
    with pytest.raises(AssertionError, match="LOOPSTOP_DISABLED"):
        assert_stopped(baited.ask)
