import json
import math

from hypothesis import given
from hypothesis import strategies as st

from loopstop_detection import replay
from tests.traces import DEFAULT, Agent, report, reports, stamped, steps


def test_an_id_that_only_the_root_carries_names_the_whole_trace():
    agent = Agent(session=None).prompt("Go.").loop(5)
    agent.span("request", {"session.id": "named-late"})
    made = report(agent)
    assert (made.session_id, made.verdict, made.spans) == ("named-late", "kill", 11)


def test_requests_that_continue_each_other_are_one_session_with_no_id_or_shared_trace():
    agent = Agent(session=None, plain=True).prompt("Go.").loop(6)
    made = report(agent)
    assert (made.session_id, made.llm_calls, made.verdict) == (agent.spans[0].trace_id.hex(), 6, "kill")


def test_identical_conversations_stay_apart():
    spans = []
    for _ in range(6):
        agent = Agent(session=None, plain=True).prompt("Hello")
        agent.reply("Hello!")
        agent.prompt("Bye").reply("Bye!")
        spans += agent.spans
    assert [made.llm_calls for made in reports(spans)] == [2] * 6


def test_two_ids_in_one_trace_are_two_sessions():
    first = Agent(session="a").prompt("Go.").loop(3)
    second = first.colleague("agent").prompt("Go.")
    second.session = "b"
    second.loop(3)
    assert [(made.session_id, made.verdict) for made in reports(first.spans)] == [("a", "ok"), ("b", "ok")]


def asked(prompts, pause):
    agent = Agent()
    for prompt in prompts:
        agent.wait(pause).new_trace().prompt(prompt).loop(1).reply("Nothing yet.")
    made = report(agent)
    return made.verdict, made.runs


def test_a_new_prompt_starts_a_run():
    assert asked([f"Question {n}" for n in range(8)], pause=0) == ("ok", 8)


def test_the_same_prompt_after_a_pause_starts_a_run():
    assert asked(["Check again."] * 8, pause=20) == ("ok", 8)


def test_a_harness_repeating_its_nudge_starts_no_run():
    assert asked(["Continue."] * 8, pause=0) == ("kill", 1)


def test_stalls_are_judged_per_branch():
    lead = Agent(name="lead").prompt("Review it.")
    lead.reply(calls=[("ask", {"task": f"Review part {part}"}) for part in range(8)])
    for part in range(8):
        lead.colleague("worker").prompt(f"Review part {part}").loop(1)
    made = report(lead)
    assert (made.verdict, made.runs) == ("ok", 1)


def test_a_call_that_two_instrumentors_saw_counts_once():
    agent = Agent().prompt("Go.").loop(3, tokens=100)
    outer = [type(span).FromString(span.SerializeToString()) for span in agent.spans if span.name == "chat"]
    for span in outer:
        span.span_id = span.span_id[::-1]
        span.start_time_unix_nano -= 1000
        span.end_time_unix_nano += 1000
    (made,) = replay.analyze(steps(agent.spans) + steps(outer, scope="framework"), DEFAULT)
    assert (made.llm_calls, made.tool_calls, made.input_tokens) == (3, 3, 300)


def without_edits(agent):
    return [
        span for span in agent.spans if b'"edit"' not in span.SerializeToString() and "edit" not in span.name
    ]


def test_missing_numbers_are_a_gap_and_no_kill_crosses_it():
    agent = Agent().prompt("Fix it.").edit_and_test(8)
    assert reports(without_edits(agent))[0].verdict == "kill"
    stamped(agent.spans)
    (made,) = reports(without_edits(agent))
    assert made.verdict == "ok"
    assert made.notes == ["Spans are missing in 8 place(s). Counting started afresh after each."]


def test_a_loop_after_a_gap_is_counted_afresh():
    spans = stamped(Agent().prompt("Go.").loop(10).spans)
    del spans[7]
    assert reports(spans)[0].findings[0].after_tool_calls == 8


def test_a_requested_call_that_was_never_seen_is_a_gap():
    agent = Agent().prompt("Fix it.").edit_and_test(8)
    assert reports([span for span in agent.spans if span.name != "execute_tool edit"])[0].verdict == "ok"


def test_a_request_that_answers_an_unseen_reply_is_a_gap():
    agent = Agent(history=True).prompt("Fix it.").edit_and_test(8)
    assert reports([span for index, span in enumerate(agent.spans) if index % 4 >= 2])[0].verdict == "ok"


LOOPING = steps(Agent(session=None, plain=True).prompt("Go.").edit_and_test(2).loop(7).spans)
HEALTHY = steps(stamped(Agent().prompt("Fix it.").edit_and_test(12).spans))


@given(st.permutations(LOOPING), st.lists(st.sampled_from(LOOPING)))
def test_order_and_copies_do_not_change_a_report(shuffled, copies):
    assert list(replay.analyze(shuffled + copies, DEFAULT)) == list(replay.analyze(LOOPING, DEFAULT))


@given(st.lists(st.sampled_from(HEALTHY), min_size=15))
def test_no_part_of_a_healthy_stamped_run_is_a_kill(some):
    assert replay.report("s1", some, DEFAULT).verdict == "ok"


def test_openinference_spans_are_read():
    agent = Agent(session=None, plain=True)
    history = {"llm.input_messages.0.message.role": "user", "llm.input_messages.0.message.content": "Go."}
    for lap in range(6):
        call = {
            "message.role": "assistant",
            "message.tool_calls.0.tool_call.id": "call_0",
            "message.tool_calls.0.tool_call.function.name": "search",
            "message.tool_calls.0.tool_call.function.arguments": '{"q": "x"}',
        }
        said = {f"llm.output_messages.0.{key}": value for key, value in call.items()}
        agent.span(
            "llm", {"openinference.span.kind": "LLM", "llm.token_count.prompt": 7, **history, **said}, 1
        )
        result = {"message.role": "tool", "message.tool_call_id": "call_0", "message.content": "none"}
        for index, message in enumerate((call, result), start=2 * lap + 1):
            history |= {f"llm.input_messages.{index}.{key}": value for key, value in message.items()}
    made = report(agent)
    assert (made.verdict, made.llm_calls, made.tool_calls, made.input_tokens) == ("kill", 6, 5, 42)


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
PART = st.fixed_dictionaries(
    {"type": st.sampled_from(["text", "tool_call", "tool_call_response", "blob"])},
    optional=dict.fromkeys(["content", "id", "name", "arguments", "response"], ANY_JSON),
)
MESSAGES = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(["user", "assistant", "tool"]), "parts": st.lists(PART, max_size=3)}
    )
    | ANY_JSON,
    max_size=4,
)


@given(
    st.lists(st.tuples(MESSAGES, MESSAGES), min_size=1, max_size=3), st.sampled_from([-5, math.nan, "many"])
)
def test_nonsense_in_messages_and_counts_costs_only_itself(exchanges, tokens):
    agent = Agent()
    for sent, said in exchanges:
        content = {"gen_ai.input.messages": json.dumps(sent), "gen_ai.output.messages": json.dumps(said)}
        agent.span(
            "chat", {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": tokens, **content}, 1
        )
    made = json.loads(report(agent).model_dump_json())
    assert (made["llm_calls"], made["input_tokens"]) == (len(exchanges), None)


def test_a_failed_request_does_not_join_strangers_who_share_a_greeting():
    greeting = [{"role": "assistant", "parts": [{"type": "text", "content": "How can I help?"}]}]
    agent = Agent(session=None, plain=True)
    for _ in range(2):
        agent.span(
            "chat", {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps(greeting)}, 1
        )
    assert len(reports(agent.spans)) == 2


def test_workers_of_one_name_that_follow_each_other_are_branches_of_their_own():
    lead = Agent()
    for _ in range(8):
        lead.colleague("worker").loop(1).reply("Done.")
    assert report(lead).verdict == "ok"


def test_content_nested_too_deeply_costs_only_itself():
    agent = Agent().loop(5)
    deep = "[" * 990 + "]" * 990
    parts = f'[{{"type": "tool_call_response", "response": {deep}}}, {{"type": "text", "content": {deep}}}]'
    agent.span("chat", {"gen_ai.operation.name": "chat", "gen_ai.input.messages": f'[{{"parts": {parts}}}]'})
    made = report(agent)
    assert (made.verdict, made.llm_calls) == ("kill", 6)
