"""Anthropic's Messages API."""

from collections.abc import Iterator, Mapping
from typing import Any

from loopstop._internal.exchange import Answer, Request
from loopstop._internal.formats import Body, add_to_messages, append, joined, objects, record
from loopstop_detection.dialects.attributes import count, media, name, records
from loopstop_detection.messages import Message, ToolCall, ToolResult


def read_request(body: Body) -> Request:
    system = [_message("system", body["system"])] if body.get("system") else []
    spoken = [_message(name(one, "role"), one.get("content")) for one in records(body.get("messages"))]
    follows = name(record(body.get("thread")), "previous_message_id")
    return Request(name(body, "model"), system + spoken, kept="thread" in body, follows=follows)


def read_answer(body: Body) -> Answer:
    usage = record(body.get("usage"))
    fresh = count(usage, "input_tokens")
    read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
    return Answer(
        _message("assistant", body.get("content")) if body.get("stop_reason") else None,
        None if fresh is None else fresh + (read or 0) + (written or 0),
        count(usage, "output_tokens"),
        read,
        written,
        model=name(body, "model"),
        id=name(body, "id"),
        finish_reason=name(body, "stop_reason"),
    )


def add_event(body: Body, event: Body) -> bool:
    delta = record(event.get("delta"))
    match event.get("type"):
        case "message_start":
            body.update(record(event.get("message")))
            body["content"] = records(body.get("content"))
        case "content_block_start":
            body.setdefault("content", []).append(
                {**record(event.get("content_block")), "at": event.get("index")}
            )
        case "content_block_delta":
            for block in records(body.get("content")):
                if isinstance(block, dict) and block.get("at") == event.get("index"):
                    append(block, "text", delta.get("text"))
                    append(block, "partial_json", delta.get("partial_json"))
        case "message_delta":
            known = {key: value for key, value in record(event.get("usage")).items() if value is not None}
            body.update(delta, usage={**record(body.get("usage")), **known})
    return event.get("type") == "message_stop"


def tool_outputs(body: Body) -> Iterator[tuple[Body, str]]:
    blocks = (block for message in objects(body.get("messages")) for block in objects(message.get("content")))
    return ((block, "content") for block in blocks if block.get("type") == "tool_result")


add_words = add_to_messages


def _message(role: str, content: object) -> Message:
    if isinstance(content, str):
        return Message(role, content)
    texts, calls, results = [], [], []
    for block in records(content):
        match block.get("type"):
            case "text":
                texts.append(str(block.get("text") or ""))
            case "tool_use":
                arguments = block.get("partial_json") or block.get("input") or {}
                calls.append(ToolCall(name(block, "id"), name(block, "name"), arguments))
            case "tool_result":
                results.append(
                    ToolResult(name(block, "tool_use_id"), _message("", block.get("content")).text)
                )
            case "thinking" | "redacted_thinking":
                pass
            case _:
                texts.append(_stand_in(block))
    return Message(role, joined(texts, role), calls, results)


def _stand_in(block: Mapping[str, Any]) -> str:
    # A cache marker moves from one request to the next, and "at" is our own.
    rest = {key: value for key, value in block.items() if key not in ("cache_control", "at")}
    return media(name(block, "id", "tool_use_id") or rest)
