"""The OpenAI Agents SDK's hand-offs, which each of its instrumentors records in another way."""

from loopstop_detection.dialects.attributes import name
from loopstop_detection.span import Span
from loopstop_detection.step import Kind, Step, as_tool_name


def read(span: Span, step: Step) -> bool:
    attributes = span.attributes
    if name(attributes, "gen_ai.operation.name", "traceloop.span.kind") in ("handoff", "agent_handoff"):
        target = name(attributes, "gen_ai.handoff.to_agent", "gen_ai.transfer.target.name")
    elif span.name.startswith("handoff to ") and "openinference.span.kind" in attributes:
        target = span.name.removeprefix("handoff to ")
    else:
        return False
    # One with no target is left for the next request's messages, or the next agent's span, to tell of.
    if target not in ("", "unknown"):
        # Named as the call that asked for it, which is where its arguments are.
        step.call_tool(f"transfer_to_{as_tool_name(target)}")
    return True


def fill(span: Span, step: Step) -> None:
    """In this SDK, one agent follows another within a run only by a hand-off."""
    step.takes_turns = span.scope.endswith("openai_agents") and step.kind is Kind.AGENT
