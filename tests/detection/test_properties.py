"""Seeded properties of whole sessions, over runs that are drawn at random."""

import gc
import math
import sys

from hypothesis import given
from hypothesis import strategies as st

from loopstop_detection import replay
from loopstop_detection.ordering import UNSTAMPED_WAIT
from loopstop_detection.report import verdict
from loopstop_detection.session import Session
from loopstop_processor.live import LiveSessions
from tests.traces import DEFAULT, Agent, stamped, steps

STRETCHES = {
    "repeat": lambda agent, n: agent.step("get", {}, "same"),
    "cycle": lambda agent, n: agent.step("read", {"path": n % 3}, f"text {n % 3}"),
    "rewording": lambda agent, n: agent.step("search", {"q": "tyre safety recall" + " x" * n}, "[]"),
    "hint": lambda agent, n: agent.step("probe", {}, f"Call me again. Round {n}"),
    "empty": lambda agent, n: agent.reply(""),
    "work": lambda agent, n: agent.step("write", {"n": len(agent.spans)}, "ok"),
    "prompt": lambda agent, n: agent.prompt(f"Question {len(agent.spans)}").reply(f"Answer {n}"),
}
# Each is healthy only because of the steps between its repeats.
HEALTHY = {
    "edit and test": lambda agent, n: agent.step("edit", {"n": len(agent.spans)}, "ok").step(
        "test", {}, "Error"
    ),
    "click and look": lambda agent, n: agent.step("next", {}, "ok").step(
        "look", {}, f"page {len(agent.spans)}"
    ),
    "hand over and work": lambda agent, n: agent.hand_off("agent", "Next.").step(
        "do", {"n": len(agent.spans)}, "ok"
    ),
}


@st.composite
def runs(draw, stretches, stamp):
    agent = Agent().prompt("Go.")
    for name, length in draw(
        st.lists(st.tuples(st.sampled_from(list(stretches)), st.integers(1, 11)), min_size=1, max_size=4)
    ):
        for n in range(length):
            stretches[name](agent, n)
    return steps(stamped(agent.spans) if draw(stamp) else agent.spans)


def live_findings(arrivals):
    live, now, found = LiveSessions(DEFAULT), 0.0, []
    for step, delay in arrivals:
        if delay:
            found += live.judge(now)
        now += delay
        live.add(step, now)
    return [one.finding for one in (*found, *live.judge(math.inf))]


@given(runs(STRETCHES, st.booleans()), st.randoms(use_true_random=False))
def test_copies_batches_and_order_do_not_change_a_finished_sessions_verdict(run, chance):
    expected = replay.report("s1", run, DEFAULT)
    sent = run + chance.choices(run, k=5)
    chance.shuffle(sent)
    assert list(replay.analyze(sent, DEFAULT)) == [expected]
    # A pause ends a batch. All of them together stay within the reorder window.
    arrivals = [(step, chance.choice([0, UNSTAMPED_WAIT / (len(sent) + 1)])) for step in sent]
    assert verdict(live_findings(arrivals)) == expected.verdict


@given(runs(HEALTHY, st.just(True)), st.randoms(use_true_random=False))
def test_reordering_or_dropping_a_healthy_runs_stamped_spans_issues_no_order(run, chance):
    lost = chance.choice(["edit", "look", "do", None])
    kept = [step for step in run if step.tool != lost and chance.random() > 0.1]
    if chance.random() < 0.5:
        chance.shuffle(kept)
    assert live_findings((step, chance.choice([0, 0, 0.1, 6])) for step in kept) == []


@given(runs(STRETCHES, st.booleans()))
def test_no_finding_looks_ahead(run):
    for finding in replay.report("s1", run, DEFAULT).findings:
        so_far = run[: finding.after_llm_calls + finding.after_tool_calls]
        assert finding in replay.report("s1", so_far, DEFAULT).findings


def reachable(root):
    seen, waiting = set(), [root]
    while waiting:
        if id(one := waiting.pop()) not in seen and not isinstance(one, type | type(sys) | type(reachable)):
            seen.add(id(one))
            waiting += gc.get_referents(one)
    return len(seen)


def test_a_session_holds_no_more_after_twice_the_steps():
    agent, session, held = Agent().prompt("Go."), Session(DEFAULT), []
    for _ in range(2):
        for n in range(2100):
            agent.step(f"tool{n % 7}", {"at": agent.clock.now}, f"result {agent.clock.now}", tokens=10)
        for step in steps(agent.spans):
            session.observe(step)
        agent.spans.clear()
        held.append(reachable(session))
    assert held[1] < 1.05 * held[0]
