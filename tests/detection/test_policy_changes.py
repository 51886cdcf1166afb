import pytest

from loopstop_detection.lookout import Lookout
from loopstop_detection.session import Session
from tests.traces import DEFAULT, Agent, policy, steps


class Job:
    """A session whose policy can change between its steps."""

    def __init__(self, text):
        self.engine, self.agent, self.pages = Session(policy(text)), Agent().prompt("Go."), 0

    def under(self, text):
        self.engine.follow(policy(text))
        return self

    def judged(self):
        new, self.agent.spans[:] = steps(self.agent.spans), []
        return [finding for step in new for finding in self.engine.observe(step)]

    def read(self, pages, agent=None, tool="read", **options):
        for _ in range(pages):
            self.pages += 1
            (agent or self.agent).step(tool, {"page": self.pages}, f"news {self.pages}", **options)
        return self.judged()

    def loop(self, times):
        self.agent.loop(times)
        return [(one.detector, one.action) for one in self.judged()]


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        ("run.steps", 4, 9),
        ("run.steps", 100, 9),
        ("session.steps", '"off"', 9),
        ("run.tool_calls", 4, 8),
        ("run.same_tool", 4, 8),
        ("run.tokens", 400, 900),
    ],
)
def test_a_changed_budget_holds_against_all_that_was_used(key, before, after):
    job = Job(f"budgets.{key} = {before}")
    assert job.read(3, tokens=100) == []
    assert job.under(text := f"budgets.{key} = {after}").read(5, tokens=100) == []
    first = job.read(1, tokens=100)[0]
    assert (first.detector, first.policy) == (f"budget_{key.split('.')[1]}", policy(text).hash)


def test_an_agent_that_is_given_its_own_budget_takes_its_steps_out_of_the_runs():
    job = Job("budgets.run.steps = 8")
    researcher = job.agent.colleague("researcher")
    assert job.read(1) + job.read(6, researcher) == []
    job.under("budgets.run.steps = 8\nagents.researcher.budgets.run.steps = 10")
    assert job.read(6) + job.read(3, researcher) == []
    assert job.read(1, researcher)[0].message == "agent researcher used up its budget of 10 model calls"
    assert job.read(1)[0].message == "the run used up its budget of 8 model calls"


def test_a_tool_that_loses_its_own_budget_brings_its_calls_back_to_the_runs():
    job = Job("budgets.run.tool_calls = 8\ntools.read.budgets.run.tool_calls = 100")
    assert job.read(5) + job.read(2, tool="write") == []
    assert job.under("budgets.run.tool_calls = 8").read(1) == []
    assert job.read(1)[0].detector == "budget_tool_calls"


def test_a_new_price_holds_for_the_calls_to_come():
    priced = "budgets.run.dollars = 7\nprices.own = {{input = {}, output = 0}}".format
    job = Job(priced(1))
    job.agent.extra = {"gen_ai.request.model": "own"}
    assert job.read(2, tokens=1_000_000) == []
    assert job.under(priced(2)).read(2, tokens=1_000_000) == []
    assert job.read(1, tokens=1_000_000)[0].detector == "budget_dollars"


def test_a_new_threshold_holds_for_the_steps_to_come():
    job = Job("")
    assert job.loop(4) == []
    assert job.under("detectors.repeat.times = 7").loop(6) == []
    assert job.loop(1) == [("repeat", "kill")]


def test_a_detector_is_switched_on_and_off():
    job = Job("")
    assert job.loop(1) == []
    assert job.under('detectors.recent_call.action = "kill"').loop(2) == [("recent_call", "kill")]
    assert job.under("").loop(2) == []


def test_what_the_new_policy_spares_is_not_killed_for_its_past():
    job = Job('[detectors]\nrepeat.action = "warn"\ncycle.action = "warn"\nrewording.action = "warn"')
    assert ("repeat", "warn") in job.loop(12)
    assert job.under("tools.search_web.polls = true").loop(12) == []


def test_the_policy_in_force_does_not_start_a_stall_afresh():
    job = Job("")
    assert job.loop(4) == []
    job.engine.follow(job.engine.policy)
    assert job.loop(1) == [("repeat", "kill")]


def test_the_model_is_not_warned_of_a_budget_that_has_been_raised():
    spans = steps(Agent().prompt("Go.").edit_and_test(2).spans)
    kept, raised = (Lookout(policy("budgets.run.steps = 5")) for _ in range(2))
    raised.follow(DEFAULT)
    assert [[one.after(step, None) for step in spans][-1] for one in (kept, raised)] == ["budget", None]
