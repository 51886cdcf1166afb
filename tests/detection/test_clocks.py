import pytest

from tests.poisons import shifting
from tests.traces import Agent, found, policy, report, stamped

WRONG = pytest.mark.parametrize("years", [(30, 30), (-30, -30), (-30, 0), (0, 30)])


def spoiled(agent, at, years):
    stamped(agent.spans)
    shifting(*years)(agent.spans[at])
    return agent


@WRONG
@pytest.mark.parametrize("at", [0, 6, 7])
def test_a_wrong_clock_neither_uses_up_a_time_budget_nor_lifts_it(years, at):
    def work(laps):
        return spoiled(Agent().edit_and_test(laps), at, years)

    half_a_minute = policy("budgets.run.seconds = 30")
    assert found(report(work(12), half_a_minute)) == []
    assert [name for name, _ in found(report(work(16), half_a_minute))] == ["budget_seconds"]


@WRONG
@pytest.mark.parametrize("at", [6, 7])
def test_a_wrong_clock_does_not_use_up_the_patience_for_polling(years, at):
    agent = Agent()
    for _ in range(20):
        agent.step("status", {"job": 1}, "running").wait(30)
    assert found(report(spoiled(agent, at, years))) == []
