import pytest

from tests.traces import Agent, report

ENGLISH = [
    *("Thanks a lot!", "You're welcome.", "I appreciate it.", "My pleasure.", "Have a great evening."),
    *("You too!", "Take care now.", "Goodbye.", "See you soon.", "Cheers."),
]
FRENCH = [
    *("Merci beaucoup.", "De rien !", "Merci encore.", "Avec plaisir.", "Bonne journée."),
    *("Vous aussi.", "À bientôt.", "Au revoir."),
]
CHINESE = ["谢谢你", "不客气", "非常感谢", "不用谢", "辛苦了", "合作愉快", "保重", "再见"]


def exchange(messages, between=lambda agent, turn: None):
    pair = [first := Agent(name="ann").prompt("Go."), first.colleague("bob")]
    for turn, message in enumerate(messages):
        between(pair[turn % 2], turn)
        pair[turn % 2].hand_off(pair[1 - turn % 2].name, message)
    return [finding.message for finding in report(first).findings]


@pytest.mark.parametrize("messages", [ENGLISH, FRENCH, CHINESE])
def test_courtesies_that_never_repeat_are_a_loop(messages):
    assert exchange(messages) == ["ann and bob exchanged 8 courtesies and did nothing else"]


def test_short_moves_polite_offers_and_thanks_for_work_are_not():
    assert exchange(["e4", "e5", "Nf3", "Nc6", "Bb5", "a6", "Ba4", "Nf6", "O-O", "Be7", "Re1", "b5"]) == []
    assert exchange([f"Thanks, but I offer {price}." for price in range(20)]) == []
    assert exchange(ENGLISH, lambda agent, turn: agent.step("fix", {"bug": turn}, "fixed")) == []
