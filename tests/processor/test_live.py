from hypothesis import given
from hypothesis import strategies as st

from loopstop_detection.ordering import GAP_WAIT, UNSTAMPED_WAIT
from loopstop_detection.policy import PRESETS
from loopstop_processor.live import IDLE_SECONDS, LiveSessions
from tests.traces import DEFAULT, Agent, stamped, steps


class Timeline:
    def __init__(self):
        self.live, self.now, self.found = LiveSessions(DEFAULT), 0.0, []

    def arrive(self, some, **options):
        for step in steps(some, **options):
            self.live.add(step, self.now)
        return self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        self.found += [(found.session, found.finding.detector) for found in self.live.judge(self.now)]
        return self


def test_stamped_spans_are_judged_at_once_and_others_after_the_window():
    assert Timeline().arrive(stamped(Agent().prompt("Go.").loop(5).spans)).found == [("s1", "repeat")]
    timeline = Timeline().arrive(Agent().prompt("Go.").loop(5).spans)
    assert timeline.found == []
    assert timeline.wait(UNSTAMPED_WAIT).found == [("s1", "repeat")]


def test_spans_that_are_sent_again_are_no_loop():
    spans, timeline = Agent().tool("get", {}, "same").spans, Timeline()
    for _ in range(10):
        timeline.arrive(spans).wait(2)
    assert timeline.found == []


def test_a_resent_batch_does_not_hide_a_loop():
    spans = Agent().prompt("Go.").loop(5).spans
    timeline = Timeline().arrive(spans[:6]).wait(2).arrive(spans[:6]).wait(2).arrive(spans[6:]).wait(2)
    assert timeline.found == [("s1", "repeat")]


def test_a_missing_stamped_span_is_waited_for():
    spans = stamped(Agent().prompt("Go.").loop(5).spans)
    timeline = Timeline().arrive(spans[:3] + spans[4:]).wait(GAP_WAIT - 1)
    assert timeline.found == []
    assert timeline.arrive(spans[3:4]).found == [("s1", "repeat")]


def test_detection_goes_on_after_a_gap_that_stays():
    spans = stamped(Agent().prompt("Go.").loop(9).spans)
    assert Timeline().arrive(spans[:3] + spans[4:]).wait(GAP_WAIT).found == [("s1", "repeat")]


def test_test_runs_that_come_later_than_their_edits_are_no_loop():
    spans = Agent().prompt("Fix it.").edit_and_test(8).spans
    edits, tests = ([span for i, span in enumerate(spans) if (i % 4 < 2) is first] for first in (True, False))
    assert Timeline().arrive(edits).wait(5).arrive(tests).wait(5).found == []


def test_a_session_that_is_named_midway_keeps_what_it_has_counted():
    agent = Agent(session=None).prompt("Go.").loop(3)
    timeline = Timeline().arrive(agent.spans).wait(2)
    agent.session = "named"
    assert timeline.arrive(agent.loop(2).spans[6:]).wait(2).found == [("named", "repeat")]
    assert timeline.live.take_aliases() == [(agent.trace_id.hex(), "named")]


def test_one_span_dated_years_ahead_does_not_blind_its_session():
    agent = Agent().prompt("Go.").wait(10**8).loop(1).wait(-(10**8))
    timeline = Timeline().arrive(agent.spans).wait(2)
    assert timeline.arrive(agent.loop(5).spans[2:]).wait(2).found == [("s1", "repeat")]


def test_a_cycle_is_seen_across_processes_that_send_in_slow_batches():
    first = Agent(name="a").prompt("Go.")
    second = first.colleague("b")
    timeline = Timeline()
    for _ in range(3):
        for _ in range(4):
            first.hand_off("b", "Yours.")
            second.hand_off("a", "No, yours.")
        for service, parity in (("a", True), ("b", False)):
            timeline.arrive(
                [s for i, s in enumerate(first.spans) if (i % 4 < 2) is parity], service=service
            ).wait(2.5)
        first.spans.clear()
    assert ("s1", "delegation") in timeline.found


def test_idle_sessions_leave_memory():
    timeline = Timeline().arrive(Agent().prompt("Go.").loop(1).spans).wait(2)
    assert timeline.live.locate("s1")[1]
    assert not timeline.wait(IDLE_SECONDS).live.locate("s1")[1]


PLAIN_LOOP = Agent(session=None, plain=True).prompt("Go.").loop(6).spans
HEALTHY = stamped(Agent().prompt("Fix it.").edit_and_test(12).spans)


@given(st.permutations(PLAIN_LOOP))
def test_a_conversation_with_no_id_is_rebuilt_from_any_order_within_the_window(shuffled):
    timeline = Timeline()
    for span in shuffled:
        timeline.arrive([span]).wait(0.1)
    assert timeline.wait(2).found == [(PLAIN_LOOP[0].trace_id.hex(), "repeat")]


@given(st.lists(st.tuples(st.sampled_from(HEALTHY), st.sampled_from([0, 0.1, 6])), min_size=20))
def test_no_order_delay_or_loss_of_a_healthy_stamped_run_is_a_finding(arrivals):
    timeline = Timeline()
    for span, delay in arrivals:
        timeline.wait(delay).arrive([span])
    assert timeline.wait(60).found == []


def test_a_users_fourth_session_at_work_is_found_under_the_strict_preset():
    timeline = Timeline()
    timeline.live = LiveSessions(PRESETS["strict"])

    def start(session, user="u1", later=0):
        agent = Agent(session).wait(later).prompt("Go.")
        agent.extra = {"user.id": user}
        timeline.arrive(agent.loop(1).spans).wait(2)
        return agent

    first = start("a")
    for session, user in (("b", "u1"), ("c", "u1"), ("d", "u2"), ("e", "u1")):
        start(session, user)
    assert set(timeline.found) == {("e", "budget_user_sessions")}
    first.reply("Done.")
    timeline.arrive(first.spans).wait(2)
    start("after one has answered")
    start("after the others fell silent", later=120)
    assert set(timeline.found) == {("e", "budget_user_sessions")}


def test_a_session_with_too_many_waiting_steps_has_them_judged_at_once(monkeypatch):
    monkeypatch.setattr("loopstop_processor.live.MAX_WAITING_STEPS", 10)
    spans = stamped(Agent().prompt("Go.").loop(7).spans)
    timeline = Timeline().arrive(spans[2:12])
    assert timeline.found == []
    assert timeline.arrive(spans[12:13]).found == [("s1", "repeat")]
