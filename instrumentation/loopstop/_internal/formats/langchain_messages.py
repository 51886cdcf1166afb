"""LangChain's messages, which stand for those of every provider that it has a model for."""

from collections.abc import Iterable, Mapping
from typing import Any

from loopstop._internal.exchange import Answer, Request
from loopstop._internal.formats import joined, record
from loopstop_detection.dialects.attributes import count, media, name
from loopstop_detection.messages import Message, ToolCall, ToolResult

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant", "function": "tool"}
# A call is also among the message's `tool_calls`, and reasoning is not sent back.
_UNSPOKEN = ("tool_use", "tool_call", "tool_call_chunk", "function_call", "reasoning", "thinking")


def read_request(model: Any, messages: Iterable[Any]) -> Request:
    """A completion model's prompts are plain text."""
    sent = list(messages)
    described = model._get_ls_params()
    return Request(
        name(described, "ls_model_name") or type(model).__name__,
        [read_message(message) for message in sent],
        name(described, "ls_provider"),
        newest=sent[-1] if sent else None,
    )


def read_answer(reply: Any) -> Answer:
    if isinstance(reply, str):
        return Answer(Message("assistant", reply))
    usage, about = record(getattr(reply, "usage_metadata", None)), reply.response_metadata
    if usage.get("total_cost") == 0:
        # It came from LangChain's cache, with the usage of the call that put it there.
        usage = {"input_tokens": 0, "output_tokens": 0}
    cached = record(usage.get("input_token_details"))
    return Answer(
        read_message(reply),
        count(usage, "input_tokens"),
        count(usage, "output_tokens"),
        count(cached, "cache_read"),
        count(cached, "cache_creation"),
        model=name(about, "model_name", "model"),
        finish_reason=name(about, "finish_reason", "stop_reason", "done_reason"),
    )


def read_message(message: Any) -> Message:
    if isinstance(message, str):
        return Message("user", message)
    role, text = getattr(message, "role", None) or _ROLES.get(message.type, message.type), text_of(message)
    if role == "tool":
        return Message(role, results=[ToolResult(getattr(message, "tool_call_id", ""), text)])
    calls = [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
    return Message(role, text, [ToolCall(name(c, "id"), name(c, "name"), c.get("args")) for c in calls])


def text_of(message: Any) -> str:
    content, role = message.content, _ROLES.get(getattr(message, "type", ""), "")
    return content if isinstance(content, str) else joined(map(_text_of_block, content), role)


def _text_of_block(block: object) -> str:
    if not isinstance(block, Mapping):
        return str(block)
    if block.get("type") in _UNSPOKEN:
        return ""
    return str(block["text"]) if "text" in block else media(block)
