from datetime import UTC, datetime

from loopstop_detection.backtest import compare
from loopstop_detection.matches import Match
from loopstop_detection.orders import Order
from tests.traces import DEFAULT, Agent, policy, report, steps

OBSERVE = policy('mode = "observe"')
LENIENT = policy('detectors.repeat.action = "warn"\ndetectors.cycle.action = "warn"')


def looping(times=8):
    return Agent().prompt("Go.").loop(times, tokens=100)


def compared(agent, proposed=DEFAULT, current=OBSERVE, findings=(), ordered=False, against="recorded"):
    about = {"match": Match(session="s1"), "author": "detector", "created_at": datetime.now(UTC)}
    orders = [Order(id="o", reason=one.message, finding=one.id, **about) for one in findings if ordered]
    return compare(
        "s1", steps(agent.spans), findings, orders, current=current, proposed=proposed, against=against
    )


def test_an_observed_loop_would_be_killed_and_the_saving_is_what_came_after():
    agent = looping()
    one = compared(agent, findings=report(agent, OBSERVE).findings)
    assert (one.change, one.proposed.detector, one.proposed.step) == ("killed", "repeat", 10)
    assert (one.recorded.is_enforced, one.current.is_enforced) == (False, False)
    assert (one.sequel.cost.steps, one.sequel.cost.tokens, one.sequel.is_suspect) == (6, 330, False)


def test_progress_and_a_final_reply_after_the_kill_are_signs_that_it_is_false():
    agent = looping(6).step("read_page", {"url": "acme.example"}, "Acme makes anvils, and has since 1949.")
    agent.reply("Acme makes anvils.")
    sequel = compared(agent).sequel
    assert (sequel.new_results, sequel.answer, sequel.is_suspect) == (1, "Acme makes anvils.", True)


def test_a_later_run_is_neither_saved_nor_a_sign_of_a_false_kill():
    agent = looping(6).wait(60).new_trace().prompt("Never mind. What is the weather?")
    agent.step("weather", {"city": "Oslo"}, "Rain.", tokens=100).reply("It rains.")
    sequel = compared(agent).sequel
    assert (sequel.cost.steps, sequel.is_suspect) == (2, False)


def test_a_finding_counts_as_enforced_only_if_something_was_done():
    agent = looping(5)
    findings = report(agent).findings
    assert compared(agent, current=DEFAULT, findings=findings).change == "killed"
    assert compared(agent, current=DEFAULT, findings=findings, ordered=True).change is None


def test_a_killed_session_is_spared_by_a_looser_policy_and_stopped_sooner_by_a_tighter():
    agent = looping(5)
    killed = {"current": DEFAULT, "findings": report(agent).findings, "ordered": True}
    assert [compared(agent, one, **killed).change for one in (LENIENT, OBSERVE)] == ["spared", "spared"]
    sooner = compared(agent, policy("detectors.repeat.times = 3"), **killed)
    assert (sooner.change, sooner.recorded.step, sooner.sequel.cost.steps) == ("sooner", 10, 4)


def test_a_call_that_only_the_next_request_tells_of_has_one_number_then_and_now():
    agent = Agent(plain=True).prompt("Go.").loop(8)
    one = compared(agent, findings=report(agent).findings)
    assert one.recorded.step == one.proposed.step == 10


def test_against_the_current_policy_only_the_edit_shows():
    def against_current(text):
        return compared(looping(), policy(text), DEFAULT, against="current")

    assert against_current("budgets.run.steps = 999").change is None
    assert against_current("detectors.repeat.times = 6").change == "later"
    assert against_current('detectors.repeat.action = "pause"').change == "paused"
    assert against_current("detectors.repeat.times = 4").sequel.cost.steps == 2


def test_a_stop_by_a_budget_across_sessions_is_not_called_spared():
    (finding,) = report(looping()).findings
    over_budget = finding.model_copy(update={"detector": "budget_user_dollars_per_day"})
    assert compared(looping(2), findings=[over_budget], ordered=True).change == "unknown"
