"""What the engine does to save time or room must not change what it finds."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopstop_detection.dialects import read_step
from loopstop_detection.novelty import noise, results
from loopstop_detection.novelty.words import folded
from loopstop_detection.phrases import GO_ROUND_AGAIN, may_say_go_round_again
from loopstop_detection.policy import PRESETS
from loopstop_detection.session import Session
from loopstop_detection.span import Span
from loopstop_detection.text import LONGEST_RESPELLED, canonical
from loopstop_processor import live
from tests.detection.test_properties import STRETCHES, reachable, runs
from tests.traces import DEFAULT, Agent, found, played, policy, stamped, steps


@given(runs(STRETCHES, st.booleans()), st.sampled_from(list(PRESETS.values())))
def test_a_session_that_is_packed_after_each_step_finds_the_same(run, preset):
    plain, packed = Session(preset), Session(preset)
    for step in run:
        assert packed.observe(step) == plain.observe(step)
        packed.pack()
        assert (packed.run, packed.judge.tension) == (plain.run, plain.judge.tension)


def test_a_packed_session_keeps_its_counts_under_a_new_policy():
    *before, last = steps(Agent().prompt("Go.").edit_and_test(2).spans)
    session = Session(DEFAULT)
    for step in before:
        session.observe(step)
    session.pack()
    session.follow(policy("[budgets.run]\ntool_calls = 3"))
    assert [finding.detector for finding in session.observe(last)] == ["budget_tool_calls"]


def test_a_session_with_arguments_too_deep_to_pack_goes_on():
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.output.messages": json.dumps([_call("DEEP")])}
    attributes["gen_ai.output.messages"] = attributes["gen_ai.output.messages"].replace(
        '"DEEP"', "[" * 600 + "]" * 600
    )
    session = Session(DEFAULT)
    session.observe(read_step(Span("t", "s", "", "chat", 1, 2, attributes, {})))
    session.pack()
    findings = [one for step in steps(Agent().prompt("Go.").loop(5).spans) for one in session.observe(step)]
    assert [finding.detector for finding in findings] == ["repeat"]


def test_the_server_packs_its_idler_sessions_and_still_catches_their_loops(monkeypatch):
    def play(at_hand):
        monkeypatch.setattr(live, "SESSIONS_AT_HAND", at_hand)
        sessions, caught = live.LiveSessions(DEFAULT), []
        agents = [steps(stamped(Agent(f"s{n}").prompt("Go.").loop(5).spans)) for n in range(30)]
        for turn in zip(*agents, strict=True):
            for step in turn:
                sessions.add(step, 0)
                caught += [(one.session, one.finding.detector) for one in sessions.judge(0)]
        return caught, sessions.used("s0")[0], reachable(sessions)

    (*few, few_objects), (*every, all_objects) = play(2), play(30)
    assert few == every == [[(f"s{n}", "repeat") for n in range(30)], 10]
    assert few_objects < 0.7 * all_objects


def _call(arguments):
    return {
        "role": "assistant",
        "parts": [{"type": "tool_call", "id": "c", "name": "get", "arguments": arguments}],
    }


def _turn(history):
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": history}
    return read_step(Span("t", "s", "", "chat", 1, 2, attributes, {})).turn


MESSAGES = st.one_of(
    st.builds(
        lambda role, text: {"role": role, "parts": [{"type": "text", "content": text}]},
        st.sampled_from(["system", "user", "assistant"]),
        st.sampled_from(["", "Go on.", ', {"role": "assistant"']),
    ),
    st.sampled_from([
        _call({"n": 1}),
        _call({"chat": [{"role": "user"}, {"role": "assistant"}]}),
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "found"}]},
    ]),
)  # fmt: skip


@given(st.lists(st.lists(MESSAGES, max_size=3), max_size=5), st.sampled_from([(",", ":"), (", ", ": ")]))
def test_a_history_that_goes_on_from_an_earlier_one_is_read_as_if_it_were_new(additions, separators):
    history = [{"role": "user", "parts": [{"type": "text", "content": "A long task. " * 100}]}]
    for added in ([], *additions):
        history += added
        assert _turn(json.dumps(history, separators=separators)) == _turn(history)


@pytest.mark.parametrize("phrase", GO_ROUND_AGAIN)
def test_the_quick_look_for_hints_misses_no_phrase(phrase):
    assert may_say_go_round_again(folded(phrase).upper().replace(" ", "\n  "))


def texts_near(pattern):
    matching = st.from_regex(pattern, fullmatch=True, alphabet=st.characters(codec="ascii"))
    return st.tuples(
        st.sampled_from(["", "a", "1", "_", "- "]), matching, st.sampled_from(["", "s", "."])
    ).map("".join)


def ascii_part(pattern):
    """Without its other alternatives, which hypothesis would refuse."""
    return re.sub(r"\|[^|()]*[^\0-\x7f][^|()]*", "", re.sub(r"\|已\(.*?\)", "", pattern.pattern))


@given(texts_near(ascii_part(results._BLANK)))
def test_the_quick_look_for_blanks_agrees_with_the_pattern(text):
    assert results.is_blank(text) == bool(results._BLANK.search(text[:160].lower()))


@given(texts_near(ascii_part(results._ACKNOWLEDGEMENT)))
def test_the_quick_look_for_acknowledgements_agrees_with_the_pattern(text):
    assert results.is_acknowledgement(text) == bool(results._ACKNOWLEDGEMENT.search(text.lower()))


@pytest.mark.parametrize(
    "label",
    [
        "after",
        "took",
        "elapsed",
        "Latency",
        "duration",
        "response_time",
        "x_ms",
        "attempt",
        "retry",
        "reTries",
        "iteration",
        "essai",
        "tentative",
    ],
)
def test_every_label_of_a_timing_or_a_count_is_noise(label):
    assert noise.without_noise(f"down, {label}: 3") == noise.without_noise(f"down, {label}: 4")


@pytest.mark.parametrize("shape", ["[%d]", "[0,%d]", '{"id":%d}', '{"id":\n-%d}'])
def test_long_integers_stay_apart(shape):
    assert canonical(shape % 10**25) != canonical(shape % (10**25 + 1))


@pytest.mark.parametrize("spacing", [{"separators": (",", ":")}, {}, {"indent": 2}])
def test_a_result_too_long_to_parse_is_still_a_list_and_still_repeats(spacing):
    rows = json.dumps([{"name": f"item {n}"} for n in range(15_000)], **spacing)
    assert len(rows) > LONGEST_RESPELLED
    assert found(played([("list", {}, rows)] * 5)) == [("repeat", 5)]
    made = played([("list", {}, rows), *(("get", {"n": n}, f"detail {n}") for n in range(100))])
    assert [one.message for one in made.findings] == [
        "one result of list, with 15,000 items, set off 100 tool calls"
    ]
