"""OpenAI's Chat Completions, which most other providers and local servers speak too."""

from collections.abc import Iterator, Mapping
from typing import Any

from loopstop._internal.exchange import Answer, Request
from loopstop._internal.formats import Body, add_to_messages, append, joined, objects, record
from loopstop_detection.dialects.attributes import count, media, name, records
from loopstop_detection.messages import Message, ToolCall, ToolResult


def read_request(body: Body) -> Request:
    return Request(name(body, "model"), [read_message(message) for message in records(body.get("messages"))])


def read_answer(body: Body) -> Answer:
    choice, usage = next(iter(records(body.get("choices"))), {}), record(body.get("usage"))
    # A stream that was left before its end has told only part of the reply.
    whole = "message" in choice and ("finish_reason" in choice or not body.get("streamed"))
    return Answer(
        read_message({**record(choice["message"]), "role": "assistant"}) if whole else None,
        count(usage, "prompt_tokens"),
        count(usage, "completion_tokens"),
        count(record(usage.get("prompt_tokens_details")), "cached_tokens"),
        model=name(body, "model"),
        id=name(body, "id"),
        finish_reason=name(choice, "finish_reason"),
    )


def add_event(body: Body, event: Body) -> bool:
    for key in ("id", "model", "usage"):
        if value := event.get(key):
            body[key] = value
    if "streamed" not in body:
        body.update(streamed=True, choices=[{"message": {"tool_calls": []}}])
    (choice,) = body["choices"]
    for update in records(event.get("choices")):
        if update.get("index"):
            continue
        if update.get("finish_reason"):
            choice["finish_reason"] = update["finish_reason"]
        for key, piece in record(update.get("delta")).items():
            if key in ("content", "refusal"):
                append(choice["message"], key, piece)
            elif key == "tool_calls":
                for part in records(piece):
                    _add_to_call(choice["message"]["tool_calls"], part)
            elif key == "function_call":
                for field, value in record(piece).items():
                    append(choice["message"].setdefault("function_call", {}), field, value)
    # Usage may still follow. The stream says when it is over.
    return False


def tool_outputs(body: Body) -> Iterator[tuple[Body, str]]:
    return (
        (one, "content") for one in objects(body.get("messages")) if one.get("role") in ("tool", "function")
    )


add_words = add_to_messages


def _add_to_call(calls: list[Body], piece: Mapping[str, Any]) -> None:
    # Some servers number every call alike, and only a new id shows that another has begun.
    call = next((c for c in reversed(calls) if c["index"] == piece.get("index")), None)
    if call is None or piece.get("id") not in (None, "", call["id"]):
        calls.append(call := {"index": piece.get("index"), "id": piece.get("id"), "function": {}})
    function = record(piece.get("function"))
    call["function"]["name"] = call["function"].get("name") or function.get("name")
    append(call["function"], "arguments", function.get("arguments"))


def read_message(message: Mapping[str, Any]) -> Message:
    role = name(message, "role")
    text = _text(message.get("content") or message.get("refusal") or "", role)
    if role in ("tool", "function"):
        return Message("tool", results=[ToolResult(name(message, "tool_call_id"), text)])
    calls = [
        _call(name(call, "id"), record(call.get("function") or call.get("custom")))
        for call in records(message.get("tool_calls"))
    ]
    if "function_call" in message and (legacy := record(message["function_call"])):
        calls.append(_call("", legacy))
    return Message(role, text or (media(message["audio"]) if message.get("audio") else ""), calls)


def _text(content: object, role: str) -> str:
    if isinstance(content, str):
        return content
    parts = (str(part["text"] if "text" in part else media(part)) for part in records(content))
    return joined(parts, role) or (media(content) if content else "")


def _call(call_id: str, function: Mapping[str, Any]) -> ToolCall:
    return ToolCall(
        call_id, name(function, "name"), function.get("arguments") or function.get("input") or "{}"
    )
