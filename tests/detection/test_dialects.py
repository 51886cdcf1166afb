"""Spans in the shapes that frameworks' instrumentors give them."""

import json
import uuid

import pytest

from tests.detection import dialect_shapes as shapes
from tests.detection.dialect_shapes import LOOP, MODEL_SHAPES, PAGES, TOOL_SHAPES, run, summary, without
from tests.traces import Agent, found, put, report, reports, steps


@pytest.mark.parametrize("model", MODEL_SHAPES)
def test_messages_alone_join_a_conversation_and_show_its_tool_calls(model):
    assert summary(report(run(LOOP, model, plain=True))) == ("kill", 8, 7, 800)
    assert summary(report(run(PAGES, model, plain=True))) == ("ok", 8, 7, 800)


@pytest.mark.parametrize("tool", TOOL_SHAPES)
def test_tool_spans_alone_tell_a_loop_from_progress(tool):
    assert found(report(run(LOOP, tool=tool))) == [("repeat", 5)]
    assert summary(report(run(PAGES, tool=tool))) == ("ok", 0, 8, None)


@pytest.mark.parametrize("tool", TOOL_SHAPES)
def test_a_call_in_both_a_span_and_the_messages_counts_once(tool):
    assert summary(report(run(LOOP, shapes.genai, tool))) == ("kill", 8, 8, 800)


HIDDEN = ["__REDACTED__", "<REDACTED>", "[Scrubbed due to 'auth']", '{"a": "[Scrubbed due to \'auth\']"}']


@pytest.mark.parametrize("hidden", HIDDEN)
def test_hidden_results_are_never_the_same(hidden):
    agents = [run([hidden] * 8, model) for model in MODEL_SHAPES]
    agents += [run([hidden] * 8, tool=tool) for tool in TOOL_SHAPES]
    assert {report(agent).verdict for agent in agents} == {"ok"}


@pytest.mark.parametrize(
    "reply",
    [
        {"gen_ai.operation.name": "chat", "gen_ai.output.messages": '[{"parts": [{"type": "text"}]}]'},
        {"llm.request.type": "chat", "gen_ai.completion.0.role": "assistant"},
        {"openinference.span.kind": "LLM", "llm.output_messages.0.message.role": "assistant"},
        {"ai.operationId": "ai.generateText.doGenerate"},
    ],
)
def test_a_reply_whose_words_were_left_out_is_not_an_empty_reply(reply):
    agent = Agent()
    for _ in range(12):
        agent.span("chat", reply, 1)
    assert summary(report(agent)) == ("ok", 12, 0, None)


def test_hidden_conversations_do_not_join_strangers():
    first, second = Agent(session=None, plain=True), Agent(session=None, plain=True)
    first.prompt("__REDACTED__").reply("__REDACTED__")
    second.messages = first.messages
    second.wait(5).prompt("__REDACTED__").reply("__REDACTED__")
    assert len(reports(first.spans + second.spans)) == 2


@pytest.mark.parametrize(
    "root",
    [
        {"gen_ai.operation.name": "invoke_agent", **shapes.EARLY},
        {"gen_ai.agent.name": "researcher", **shapes.EARLY},
        {"openinference.span.kind": "AGENT", "llm.token_count.prompt": 800},
        {"traceloop.span.kind": "workflow", **shapes.EARLY},
        {"ai.operationId": "ai.generateText", "ai.usage.inputTokens": 800, **shapes.EARLY},
        {"llm.request.type": "embedding", **shapes.EARLY},
    ],
)
def test_usage_on_a_span_that_is_no_model_call_is_not_counted(root):
    agent = run(PAGES, shapes.genai)
    agent.span("root", root)
    assert summary(report(agent)) == ("ok", 8, 7, 800)


@pytest.mark.parametrize(
    ("attributes", "session"),
    [
        ({"ai.telemetry.metadata.sessionId": "s"}, "s"),
        ({"traceloop.association.properties.session_id": "s"}, "s"),
        ({"gen_ai.conversation.id": "sub-agent", "pydantic_ai.root_conversation_id": "s"}, "s"),
        ({"mcp.session.id": "s"}, ""),
    ],
)
def test_what_names_a_session(attributes, session):
    (step,) = steps([Agent(session=None).span("work", attributes)])
    assert step.session == session


@pytest.mark.parametrize(
    "usage",
    [
        {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.cache_read.input_tokens": 90},
        {"gen_ai.usage.prompt_tokens": 10, "gen_ai.usage.cache_read_input_tokens": 90},
        {"gen_ai.usage.input_tokens": 10, "gen_ai.usage.cache_creation.input_tokens": 90},
    ],
)
def test_input_tokens_include_cached_ones_once(usage):
    (step,) = steps([Agent().span("chat", {"gen_ai.operation.name": "chat", **usage})])
    assert (step.input_tokens, step.cache_read_tokens + step.cache_write_tokens) == (100, 90)


def test_logfires_pending_spans_are_not_steps():
    agent = run(LOOP, shapes.genai, shapes.genai_tool)
    pending = [shapes.within(span) for span in agent.spans]
    for span in pending:
        span.end_time_unix_nano = span.start_time_unix_nano
        put(without(span, "gen_ai.output", "gen_ai.usage"), {"logfire.span_type": "pending_span"})
    assert summary(*reports(agent.spans + pending)) == ("kill", 8, 8, 800)
    assert reports(pending)[0].llm_calls == 0


def test_a_request_that_is_retried_does_not_run_its_tools_again():
    agent = run(PAGES[:1], shapes.genai, same_ids=True)
    for _ in range(8):
        without(shapes.genai(agent, [("call_0", PAGES[0])], "none"), "gen_ai.output", "gen_ai.usage")
    assert summary(report(agent)) == ("ok", 9, 1, 100)


@pytest.mark.parametrize(("results", "verdict"), [(LOOP, "kill"), (PAGES, "ok")])
def test_compaction_neither_starts_a_run_nor_hides_a_loop(results, verdict):
    agent = Agent(history=True).prompt("Go.")
    for lap, result in enumerate(results):
        if lap % 3 == 2:
            agent.messages, agent.extra = [], {"gen_ai.conversation.compacted": "true"}
            agent.prompt(f"A summary of the first {lap} steps")
        agent.step("search", {"query": "acme"}, result)
    assert (report(agent).verdict, report(agent).runs) == (verdict, 1)
    agent.reply("Done.")
    agent.prompt("And Globex?").reply("No idea.")
    assert report(agent).runs == 2


def cut_short(shape, kept=()):
    """From its fourth call on, a span keeps only the first three messages, and the attributes in `kept`."""

    def cut(agent, done, call_id):
        if len(done) < 3:
            return shape(agent, done, call_id)
        span = shape(agent, done[:1], call_id)
        without(span, "llm.output", "llm.token", "gen_ai.completion", "gen_ai.usage")
        response = {"choices": [{"message": shapes.wire_reply(call_id)}], "usage": {"prompt_tokens": 100}}
        raw = {"input.value": {"messages": shapes.wire_history(done)}, "output.value": response}
        put(span, {key: json.dumps(raw[key]) for key in kept})
        span.dropped_attributes_count = 9
        return span

    return cut


def test_what_the_attribute_limit_dropped_is_read_from_the_raw_request_and_response():
    model = cut_short(shapes.openinference, kept=("input.value", "output.value"))
    made = report(run(LOOP, model, plain=True))
    assert (summary(made), made.notes[:-1]) == (("kill", 8, 7, 800), [])


@pytest.mark.parametrize("shape", [shapes.openinference, shapes.numbered_prompts])
def test_a_history_that_lost_its_end_is_not_taken_for_a_repeat(shape):
    made = report(run(PAGES * 2, cut_short(shape)))
    assert summary(made) == ("ok", 16, 2, 300)
    assert "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT" in made.notes[0]


def in_a_node_of_its_own(agent, call_id, result):
    shapes.genai_tool(agent, call_id, result).parent_span_id = uuid.uuid4().bytes[:8]


def test_a_loop_that_starts_past_the_attribute_limit_is_found_in_the_tool_spans():
    agent = run(PAGES + LOOP, cut_short(shapes.openinference), in_a_node_of_its_own)
    assert found(report(agent)) == [("repeat", 13)]


@pytest.mark.parametrize("is_parent", [False, True])
def test_a_stream_that_outlasts_its_tool_is_read_in_the_order_that_things_happened(is_parent):
    agent = run(LOOP, shapes.vercel, shapes.vercel_tool)
    for stream, tool in zip(agent.spans[::2], agent.spans[1::2], strict=True):
        stream.end_time_unix_nano = tool.end_time_unix_nano + 1000
        tool.parent_span_id = stream.span_id if is_parent else tool.parent_span_id
    made = report(agent)
    assert (found(made), made.tool_calls, made.runs) == ([("repeat", 5)], 8, 1)


def tool_message(content):
    return {"type": "tool", "content": content, "id": str(uuid.uuid4()), "tool_call_id": uuid.uuid4().hex}


def from_openinference(lap, content):
    wrapped = {"type": "tool", "data": tool_message(content)}
    tool = {"openinference.span.kind": "TOOL", "tool.name": "search", "session.id": "thread-1"}
    return {**tool, "input.value": "acme", "output.value": json.dumps(wrapped)}


def from_openllmetry(lap, content):
    asked = {"input_str": "", "inputs": {"q": "acme"}, "tags": [], "metadata": {"langgraph_step": lap}}
    return {
        "traceloop.association.properties.thread_id": "thread-1",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.call.arguments": json.dumps(asked),
        "gen_ai.tool.call.result": json.dumps({"output": {"lc": 1, "kwargs": tool_message(content)}}),
    }


@pytest.mark.parametrize("shape", [from_openinference, from_openllmetry])
def test_langchains_envelopes_hide_neither_a_loop_nor_progress(shape):
    looping, paging = Agent(session=None), Agent(session=None)
    for lap in range(9):
        looping.span("search", shape(lap, "No results."), 0.1)
        paging.span("search", shape(lap, f"Page {lap}"), 0.1)
    assert (report(looping).session_id, found(report(looping))) == ("thread-1", [("repeat", 5)])
    assert found(report(paging)) == []


def test_a_reply_that_is_sent_back_without_its_calls_is_no_gap():
    agent = Agent(history=True).prompt("Go.")
    for lap in range(8):
        agent.step("search", {"query": "acme"}, "No results.", text=f"Let me look, take {lap}.")
        agent.messages.pop()
        agent.messages[-1]["parts"].pop()
    assert found(report(agent)) == [("repeat", 5)]
