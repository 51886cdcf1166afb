"""OpenLLMetry's spans for tools, agents and workflows. Its model spans follow the GenAI conventions."""

from loopstop_detection.dialects.attributes import name
from loopstop_detection.dialects.content import unquoted
from loopstop_detection.span import Span
from loopstop_detection.step import Kind, Step
from loopstop_detection.text import canonical


def read(span: Span, step: Step) -> bool:
    attributes = span.attributes
    entity = name(attributes, "traceloop.entity.name")
    match name(attributes, "traceloop.span.kind"):
        case "tool":
            step.call_tool(name(attributes, "gen_ai.tool.name") or entity or span.name.removesuffix(".tool"))
            step.call_id = name(attributes, "gen_ai.tool.call.id")
            step.arguments = canonical(attributes.get("traceloop.entity.input"))
            step.result = canonical(unquoted(attributes.get("traceloop.entity.output")))
        case "agent":
            step.kind, step.agent = Kind.AGENT, step.agent or entity
        case "workflow":
            step.kind = Kind.AGENT
        case _:
            return False
    return True
