from tests.traces import Agent, report


def replies(*texts):
    agent = Agent().prompt("Go.")
    for text in texts:
        agent.reply(text)
    return [finding.message for finding in report(agent).findings]


def test_empty_replies_in_a_row_are_a_loop():
    assert replies(*["", " \n"] * 5) == ["the model gave 6 empty replies in a row"]


def test_occasional_and_hidden_replies_are_not():
    assert replies(*["", "", "Hm."] * 8) == []
    assert replies(*["__REDACTED__"] * 20) == []
