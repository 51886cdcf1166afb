"""OpenInference, which flattens each message into numbered attributes."""

import re
from typing import Any

from loopstop_detection.dialects.attributes import count, media, name, numbered, record, records, words
from loopstop_detection.dialects.content import converse, messages
from loopstop_detection.messages import Message, ToolCall, ToolResult, Turn, first_reply
from loopstop_detection.span import Span
from loopstop_detection.step import MODEL, Kind, Step
from loopstop_detection.text import canonical

_AGENTS_SDK_HANDOFF = "handoff to "
_RESPONSE_ID = re.compile(r'"id": ?"((?:chatcmpl-|resp_)[\w-]+)"')


def read(span: Span, step: Step) -> bool:
    attributes = span.attributes
    match name(attributes, "openinference.span.kind").upper():
        case "LLM":
            step.kind = MODEL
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


def fill(span: Span, step: Step) -> None:
    """Make up for the attribute limit, which flattened messages pass after a dozen calls."""
    attributes = span.attributes
    if step.kind is not MODEL or "openinference.span.kind" not in attributes:
        return
    output = name(attributes, "output.value")
    if not step.response_id and (found := _RESPONSE_ID.search(output)):
        step.response_id = found.group(1)
    # A reply of which only the role was recorded is not an empty one.
    recorded = "llm.output_messages.0.message.content" in attributes or output.startswith(("{", "["))
    if step.reply and not (step.reply.text or step.reply.calls or recorded):
        step.reply = None
    if not span.cut_short:
        return
    # A history that lost only its start still ends well. Any other part would pass for another request.
    if None in (step.reply, step.input_tokens) or "llm.input_messages.0.message.role" in attributes:
        step.turn = step.reply = None
    request, response = attributes.get("input.value"), record(output)
    sent = records(record(request).get("messages", request))
    replies = [choice.get("message") for choice in records(response.get("choices"))]
    converse(step, messages(sent) if all("role" in one for one in sent) else [], messages(replies))
    if usage := record(response.get("usage")):
        step.input_tokens = count(usage, "prompt_tokens", "input_tokens")
        step.output_tokens = count(usage, "completion_tokens", "output_tokens")
        if cached := count(record(usage.get("prompt_tokens_details")), "cached_tokens"):
            step.cache_read_tokens = cached
    step.cut_short = step.input_tokens is None or step.reply is None


def _message(fields: dict[str, Any]) -> Message:
    role = name(fields, "message.role")
    content = fields.get("message.content")
    if parts := numbered(fields, "message.contents"):
        content = words(part.get("message_content.text") or media(part) for part in parts)
    if role == "tool":
        return Message(role, results=[ToolResult(name(fields, "message.tool_call_id"), content)])
    calls = [
        ToolCall(
            name(call, "tool_call.id"),
            name(call, "tool_call.function.name"),
            # Empty arguments are left out. Hidden ones are replaced by a placeholder.
            call.get("tool_call.function.arguments", "{}"),
        )
        for call in numbered(fields, "message.tool_calls")
    ]
    return Message(role, str(content or ""), calls)
