"""Bedrock's Converse, which Strands speaks to every provider."""

import zlib
from collections.abc import Mapping
from typing import Any

from loopstop._internal.exchange import Answer, Request
from loopstop._internal.formats import Body, append, joined, record
from loopstop_detection.dialects.attributes import count, media, name, records
from loopstop_detection.messages import Message, ToolCall, ToolResult
from loopstop_detection.text import canonical

# These say nothing to the model, or are not sent back as they came.
_UNSPOKEN = {"toolUse", "toolResult", "cachePoint", "reasoningContent"}


def read_request(body: Body) -> Request:
    system = [Message("system", text)] if (text := read_content(body.get("system"))) else []
    return Request(name(body, "modelId"), [*system, *map(_message, records(body.get("messages")))])


def read_answer(body: Body) -> Answer:
    usage = record(body.get("usage"))
    sent, said = count(usage, "inputTokens"), count(usage, "outputTokens")
    read, written = count(usage, "cacheReadInputTokens"), count(usage, "cacheWriteInputTokens")
    # Only the total shows whether a provider counted cached tokens as input.
    if sent is not None and sent + (said or 0) != count(usage, "totalTokens"):
        sent += (read or 0) + (written or 0)
    reply = _message({"role": "assistant", "content": body.get("content")})
    return Answer(reply, sent, said, read, written, finish_reason=name(body, "stopReason"))


def add_event(body: Body, event: Body) -> bool:
    blocks = body.setdefault("content", [{}])
    start = record(record(event.get("contentBlockStart")).get("start"))
    delta = record(record(event.get("contentBlockDelta")).get("delta"))
    if "contentBlockStop" in event:
        blocks.append({})
    append(blocks[-1], "text", delta.get("text"))
    if use := record(start.get("toolUse") or delta.get("toolUse")):
        whole = blocks[-1].setdefault("toolUse", {})
        whole.update({key: use[key] for key in ("toolUseId", "name") if use.get(key)})
        append(whole, "input", use.get("input"))
    body.update(record(event.get("messageStop")), **record(event.get("metadata")))
    return "metadata" in event


def read_content(blocks: object, role: str = "") -> str:
    return joined((_text(block) for block in records(blocks) if block.keys() - _UNSPOKEN), role)


def _text(block: Mapping[str, Any]) -> str:
    if "text" in block:
        return str(block["text"])
    if "json" in block and (text := canonical(block["json"])):
        return text
    return media(_without_bytes(block))


def _without_bytes(value: object) -> object:
    """Images and documents hold raw bytes, which are no JSON, and are sent again with every request."""
    if isinstance(value, Mapping):
        return {key: _without_bytes(inner) for key, inner in value.items()}
    return zlib.crc32(value) if isinstance(value, bytes | bytearray) else value


def _message(message: Mapping[str, Any]) -> Message:
    blocks = list(records(message.get("content")))
    uses, results = ([record(one[key]) for one in blocks if key in one] for key in ("toolUse", "toolResult"))
    return Message(
        name(message, "role"),
        read_content(blocks, name(message, "role")),
        [ToolCall(name(use, "toolUseId"), name(use, "name"), use.get("input") or "{}") for use in uses],
        [ToolResult(name(one, "toolUseId"), read_content(one.get("content"))) for one in results],
    )
