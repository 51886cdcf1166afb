from tests.traces import Agent, report


def calls(seconds, tools=1):
    agent = Agent()
    for n in range(300):
        agent.tool(f"api{n % tools}", {"n": n}, "ok", seconds=seconds)
    return [(finding.action, finding.message) for finding in report(agent).findings]


def test_more_than_a_minutes_worth_of_one_tool_warns():
    assert calls(0.3) == [("warn", "api0 ran 101 times within a minute, over the limit of 100")]


def test_the_same_number_over_more_time_or_more_tools_does_not():
    assert calls(0.7) == calls(0.3, tools=3) == []
