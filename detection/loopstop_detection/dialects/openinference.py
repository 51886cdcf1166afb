"""OpenInference, which flattens each message into numbered attributes."""

from typing import Any

from loopstop_detection.dialects.attributes import count, media, name, numbered
from loopstop_detection.messages import Message, ToolCall, ToolResult, Turn, first_reply
from loopstop_detection.span import Span
from loopstop_detection.step import Kind, Step
from loopstop_detection.text import canonical

_AGENTS_SDK_HANDOFF = "handoff to "


def read(span: Span, step: Step) -> bool:
    attributes = span.attributes
    match name(attributes, "openinference.span.kind").upper():
        case "LLM":
            step.kind = Kind.MODEL
            step.model = name(attributes, "llm.model_name")
            step.input_tokens = count(attributes, "llm.token_count.prompt")
            step.output_tokens = count(attributes, "llm.token_count.completion")
            step.provider = name(attributes, "llm.provider", "llm.system")
            step.count_cached(
                count(attributes, "llm.token_count.prompt_details.cache_read"),
                count(attributes, "llm.token_count.prompt_details.cache_write"),
            )
            if sent := numbered(attributes, "llm.input_messages"):
                step.turn = Turn.of([_message(record) for record in sent])
            if said := numbered(attributes, "llm.output_messages"):
                step.reply = first_reply([_message(record) for record in said])
        case "TOOL" if span.name.startswith(_AGENTS_SDK_HANDOFF) and "tool.name" not in attributes:
            # Named as the call that asked for it, which is where its arguments are.
            step.call_tool(f"transfer_to_{span.name.removeprefix(_AGENTS_SDK_HANDOFF)}")
        case "TOOL":
            step.call_tool(name(attributes, "tool.name") or span.name)
            step.call_id = name(attributes, "tool.id", "tool_call.id")
            step.arguments = canonical(attributes.get("input.value"))
            step.result = canonical(attributes.get("output.value"))
        case "AGENT":
            step.kind = Kind.AGENT
        case _:
            return False
    return True


def _message(record: dict[str, Any]) -> Message:
    role = name(record, "message.role")
    content = record.get("message.content")
    if parts := numbered(record, "message.contents"):
        content = "".join(str(part.get("message_content.text") or media(part)) for part in parts)
    if role == "tool":
        return Message(role, results=[ToolResult(name(record, "message.tool_call_id"), content)])
    calls = [
        ToolCall(
            name(call, "tool_call.id"),
            name(call, "tool_call.function.name"),
            # Empty arguments are left out. Hidden ones are replaced by a placeholder.
            call.get("tool_call.function.arguments", "{}"),
        )
        for call in numbered(record, "message.tool_calls")
    ]
    return Message(role, str(content or ""), calls)
