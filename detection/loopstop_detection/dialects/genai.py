"""OpenTelemetry's GenAI conventions."""

from collections.abc import Mapping
from typing import Any

from loopstop_detection.dialects.attributes import count, media, name, records, words
from loopstop_detection.dialects.content import plain, unquoted
from loopstop_detection.dialects.resent import read_turn
from loopstop_detection.messages import Message, ToolCall, ToolResult, first_reply
from loopstop_detection.span import Span
from loopstop_detection.step import MODEL, Kind, Step
from loopstop_detection.text import HIDDEN, canonical

_MODEL_OPERATIONS = frozenset({"chat", "generate_content", "text_completion"})


def read(span: Span, step: Step) -> bool:
    attributes = span.attributes
    operation = name(attributes, "gen_ai.operation.name")
    if operation in _MODEL_OPERATIONS:
        read_model(span, step)
    elif operation == "execute_tool":
        step.call_tool(
            name(attributes, "gen_ai.tool.name") or span.name.removeprefix("execute_tool "),
            name(attributes, "gen_ai.transfer.target.name"),
        )
        step.call_id = name(attributes, "gen_ai.tool.call.id")
        step.arguments = canonical(attributes.get("gen_ai.tool.call.arguments"))
        step.result = canonical(attributes.get("gen_ai.tool.call.result"))
    elif operation in ("invoke_agent", "invoke_workflow"):
        step.kind = Kind.AGENT
    else:
        return False
    return True


def fill(span: Span, step: Step) -> None:
    """Read a tool's span as frameworks really write it."""
    attributes = span.attributes
    if not step.tool:
        return
    # Pydantic AI's earlier names.
    if step.arguments is None:
        step.arguments = canonical(attributes.get("tool_arguments"))
    result = attributes.get("tool_response") if step.result is None else step.result
    if (bare := plain(unquoted(result))) is not step.result:
        step.result = canonical(bare)
    step.error |= name(attributes, "gen_ai.tool.status") == "error"
    step.over_mcp = "mcp.method.name" in attributes


def read_model(span: Span, step: Step) -> None:
    attributes = span.attributes
    step.kind = MODEL
    step.model = name(attributes, "gen_ai.response.model", "gen_ai.request.model")
    step.input_tokens = count(attributes, "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens")
    step.output_tokens = count(attributes, "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")
    step.provider = name(attributes, "gen_ai.provider.name", "gen_ai.system")
    step.response_id = name(attributes, "gen_ai.response.id")
    step.compacted = attributes.get("gen_ai.conversation.compacted") in (True, "true")
    step.count_cached(
        count(attributes, "gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens"),
        count(
            attributes,
            "gen_ai.usage.cache_write.input_tokens",
            "gen_ai.usage.cache_creation.input_tokens",
            "gen_ai.usage.cache_creation_input_tokens",
            "gen_ai.usage.cache_write_input_tokens",
        ),
    )
    if sent := attributes.get("gen_ai.input.messages"):
        step.turn = read_turn(sent, _message)
    if said := records(attributes.get("gen_ai.output.messages")):
        step.reply = first_reply([_message(record) for record in said])


def _message(record: Mapping[str, Any]) -> Message:
    texts, calls, results = [], [], []
    for part in records(record.get("parts")):
        match part.get("type"):
            case "text":
                texts.append(part.get("content", HIDDEN) or "")
            case "tool_call":
                calls.append(ToolCall(name(part, "id"), name(part, "name"), part.get("arguments")))
            case "tool_call_response":
                results.append(ToolResult(name(part, "id"), part.get("response", part.get("result"))))
            case "reasoning":
                pass
            case _:
                texts.append(media(part))
    return Message(name(record, "role"), words(texts) if texts else "", calls, results)
