"""Hand-offs, which senders record as tools, as spans of their own, or not at all."""

import pytest

from loopstop_detection import replay
from tests.detection.dialect_shapes import without
from tests.traces import DEFAULT, Agent, found, report, steps

NAMES = ("Triage Agent", "Billing Agent")
TOOLS = ("transfer_to_billing_agent", "transfer_to_triage_agent")
AGENTS_SDK = "opentelemetry.instrumentation.genai.openai_agents"


def test_the_agents_sdks_hand_off_spans_are_hand_offs():
    agent = Agent(name=None)
    for lap in range(12):
        giver, taker = ("triage", "billing")[lap % 2], ("billing", "triage")[lap % 2]
        call = {"llm.output_messages.0.message.tool_calls.0.tool_call.function.name": f"transfer_to_{taker}"}
        agent.span("generation", {"openinference.span.kind": "LLM", **call}, 1)
        agent.span(f"handoff to {taker}", {"openinference.span.kind": "TOOL", "input.value": giver})
    made = report(agent)
    assert (made.handoffs, made.tool_calls, found(made)) == (12, 0, [("delegation", 0)])


def ping_pong(span, words=lambda lap: ""):
    """Twelve hand-offs that the messages tell of, each also leaving this span."""
    agent = Agent(name=None, history=True).prompt("Help.")
    for lap in range(12):
        agent.name = NAMES[lap % 2]
        (call_id,) = agent.reply(words(lap), [(TOOLS[lap % 2], {})])
        agent.span(*span(NAMES[1 - lap % 2], lap))
        told = {"type": "tool_call_response", "id": call_id, "response": "Transferred."}
        agent.messages.append({"role": "tool", "parts": [told]})
    agent.reply("Done.")
    return agent


def openinference(target, lap):
    return f"handoff to {target}", {"openinference.span.kind": "TOOL"}


def openllmetry(target, lap):
    return "handoff", {"gen_ai.operation.name": "handoff", "gen_ai.handoff.to_agent": target}


def target_unknown(target, lap):
    return "triage → unknown.handoff", {"gen_ai.operation.name": "handoff"}


def with_the_graphs_state(target, lap):
    tool = {"traceloop.span.kind": "tool", "traceloop.entity.name": TOOLS[lap % 2]}
    return "tool", {**tool, "traceloop.entity.input": f'{{"state": {{"messages": {lap}}}}}'}


@pytest.mark.parametrize("span", [openinference, openllmetry, target_unknown, with_the_graphs_state])
def test_each_hand_off_counts_once_and_a_ping_pong_is_a_loop(span):
    made = report(ping_pong(span))
    assert (made.handoffs, made.tool_calls, found(made)) == (12, 0, [("delegation", 0)])


@pytest.mark.parametrize(
    ("words", "verdict"), [(lambda lap: "", "kill"), (lambda lap: f"Clause {lap} is settled.", "ok")]
)
def test_where_replies_are_not_recorded_the_next_request_tells_what_was_said(words, verdict):
    agent = ping_pong(target_unknown, words)
    for span in agent.spans:
        without(span, "gen_ai.output")
    assert (report(agent).handoffs, report(agent).verdict) == (12, verdict)


def turns(names, scope=AGENTS_SDK, agent=None, overlap=0):
    agent = agent or Agent(name=None)
    for name in names:
        agent.span(name, {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}, 1)
        agent.wait(-overlap)
    (made,) = replay.analyze(steps(agent.spans, scope=scope), DEFAULT)
    return made


def test_a_change_of_agent_counts_as_a_hand_off_but_proves_no_loop():
    made = turns(NAMES * 10)
    assert (made.handoffs, made.verdict) == (19, "ok")


def test_agents_that_work_at_once_or_again_or_in_a_pipeline_hand_nothing_off():
    assert turns(NAMES * 3, overlap=0.5).handoffs == 0
    assert turns(NAMES[:1] * 3).handoffs == 0
    assert turns(NAMES * 3, scope="openinference.instrumentation.crewai").handoffs == 0


def test_a_change_of_agent_adds_nothing_where_messages_tell_of_hand_offs():
    assert turns(NAMES * 6, agent=ping_pong(target_unknown)).handoffs == 12
