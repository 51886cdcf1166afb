"""Spans in the shapes that frameworks' instrumentors give them."""

import json
import uuid

import pytest

from tests.traces import Agent, found, report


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


def test_the_agents_sdks_hand_off_spans_are_hand_offs():
    agent = Agent(name=None)
    for lap in range(12):
        giver, taker = ("triage", "billing")[lap % 2], ("billing", "triage")[lap % 2]
        call = {"llm.output_messages.0.message.tool_calls.0.tool_call.function.name": f"transfer_to_{taker}"}
        agent.span("generation", {"openinference.span.kind": "LLM", **call}, 1)
        agent.span(f"handoff to {taker}", {"openinference.span.kind": "TOOL", "input.value": giver})
    made = report(agent)
    assert (made.handoffs, made.tool_calls, found(made)) == (12, 0, [("delegation", 0)])
