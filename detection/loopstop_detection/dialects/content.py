"""Messages as a provider or framework spells them, which is how many spans hold them."""

from collections.abc import Mapping
from typing import Any

from loopstop_detection.dialects.attributes import media, name, record, records, words
from loopstop_detection.messages import Message, ToolCall, ToolResult, Turn, first_reply
from loopstop_detection.step import Step
from loopstop_detection.text import parse_json

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_THOUGHTS = frozenset({"reasoning", "reasoningContent", "redacted-reasoning", "thinking"})
_BEDROCK_BLOCKS = ("text", "toolUse", "toolResult", "reasoningContent", "cachePoint")


def converse(step: Step, sent: list[Message], said: list[Message]) -> None:
    """Give a model step its request and its reply, where it has none yet."""
    if sent and step.turn is None:
        step.turn = Turn.of(sent)
    if said and step.reply is None:
        step.reply = first_reply(said)


def messages(value: object, role: str = "") -> list[Message]:
    return [message(one, role) for one in records(value)]


def message(source: Mapping[str, Any], role: str = "") -> Message:
    """Reads OpenAI's, Anthropic's, Bedrock's, the Vercel AI SDK's and the GenAI conventions' shapes."""
    role = name(source, "role") or role
    role = _ROLES.get(role, role)
    content = source.get("parts", source.get("content"))
    texts: list[object] = []
    calls = [tool_call(call) for call in records(source.get("tool_calls"))]
    results: list[ToolResult] = []
    blocks = _blocks(content)
    for kind, block in blocks:
        match kind:
            case "text" | "input_text" | "output_text":
                texts.append(_first(block, "text", "content"))
            case "tool_call" | "tool-call" | "tool_use" | "toolUse":
                calls.append(tool_call(block))
            case "tool_call_response" | "tool-result" | "tool_result" | "toolResult":
                outcome = _first(block, "response", "result", "output", "content")
                results.append(ToolResult(_call_id(block), plain(outcome)))
            case _ if kind not in _THOUGHTS and kind != "cachePoint":
                texts.append(media(block))
    if role == "tool" and not results:
        return Message(role, results=[ToolResult(_call_id(source), plain(content))])
    # With no content at all, and no call either, it was left out.
    if not blocks and (content is not None or not calls):
        texts.append(content)
    return Message(role, words(texts), calls, results)


def tool_call(source: Mapping[str, Any]) -> ToolCall:
    function = record(source.get("function")) or source
    return ToolCall(
        _call_id(source), name(function, "name", "toolName"), _first(function, "arguments", "args", "input")
    )


def plain(result: object) -> object:
    """A tool's result without the wrapping that says it is text, which would hide an error or a hint."""
    if isinstance(result, str) and not result.startswith("[{"):
        return result
    if isinstance(result, Mapping) and result.keys() == {"type", "value"}:
        return result["value"]
    blocks = _blocks(result)
    if blocks and all(kind == "text" and block.keys() <= {"type", "text"} for kind, block in blocks):
        return words(block.get("text") for _, block in blocks)
    return result


def unquoted(value: object) -> object:
    """The text itself, where a sender wrote every value as JSON."""
    parsed = parse_json(value) if isinstance(value, str) and value.startswith('"') else None
    return parsed if isinstance(parsed, str) else value


def _blocks(content: object) -> list[tuple[str, Mapping[str, Any]]]:
    """The parts of a message with their kinds. None, if this is a text that only looks like a list."""
    if isinstance(content, str) and not content.startswith("[{"):
        return []
    found = []
    for block in records(content):
        kind = name(block, "type")
        if not kind and len(block) == 1:
            (kind,) = block
            block = block if kind == "text" else record(block[kind]) or block
        found.append((kind, block))
    known = any(kind in _BEDROCK_BLOCKS or kind.startswith("tool") for kind, _ in found)
    return found if known or not isinstance(content, str) else []


def _call_id(source: Mapping[str, Any]) -> str:
    return name(source, "tool_call_id", "toolCallId", "toolUseId", "tool_use_id", "id")


def _first(source: Mapping[str, Any], *keys: str) -> Any:
    return next((source[key] for key in keys if key in source), None)
