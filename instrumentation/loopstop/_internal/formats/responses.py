"""OpenAI's Responses API, where one reply is several items and the provider may keep the history."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from loopstop._internal.exchange import Answer, Request
from loopstop._internal.formats import Body, joined, objects, record
from loopstop_detection.dialects.attributes import count, media, name, records
from loopstop_detection.messages import Message, ToolCall, ToolResult

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# Where each kind of call that the client carries out has its arguments.
_ARGUMENTS = ("arguments", "input", "action", "actions", "operation")


def read_request(body: Body) -> Request:
    given = body.get("input")
    messages = [Message("user", given)] if isinstance(given, str) else read_items(records(given))
    if instructions := name(body, "instructions"):
        messages.insert(0, Message("system", instructions))
    follows = name(body, "previous_response_id", "conversation") or name(
        record(body.get("conversation")), "id"
    )
    return Request(name(body, "model"), messages, kept=True, follows=follows)


def read_answer(body: Body) -> Answer:
    usage, status = record(body.get("usage")), name(body, "status")
    said = read_items(records(body.get("output"))) or [Message("assistant")]
    return Answer(
        said[-1] if "output" in body and status in ("", "completed", "incomplete") else None,
        count(usage, "input_tokens"),
        count(usage, "output_tokens"),
        count(record(usage.get("input_tokens_details")), "cached_tokens"),
        model=name(body, "model"),
        id=name(body, "id"),
        finish_reason=status,
    )


def add_event(body: Body, event: Body) -> bool:
    items = objects(body.get("output"))
    if event.get("type") == "response.output_item.done":
        items += objects([event.get("item")])
    body.update(record(event.get("response")))
    body["output"] = objects(body.get("output")) or items
    body.setdefault("status", "in_progress")
    return event.get("type") in _LAST_EVENTS


def tool_outputs(body: Body) -> Iterator[tuple[Body, str]]:
    return (
        (one, "output") for one in objects(body.get("input")) if name(one, "type").endswith("_call_output")
    )


def add_words(body: Body, words: str) -> bool:
    given = body.get("input") or []
    earlier = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(earlier, list):
        return False
    body["input"] = [*earlier, {"role": "user", "content": words}]
    return True


def read_items(items: Iterable[Mapping[str, Any]]) -> list[Message]:
    messages: list[Message] = []
    for message in filter(None, map(_message, items)):
        if messages and messages[-1].role == message.role == "assistant":
            messages[-1].text += message.text
            messages[-1].calls = [*messages[-1].calls, *message.calls]
        else:
            messages.append(message)
    return messages


def _message(item: Mapping[str, Any]) -> Message | None:
    kind = name(item, "type")
    if kind.endswith("_call_output"):
        return Message("tool", results=[ToolResult(name(item, "call_id", "id"), _text(item.get("output")))])
    if kind.endswith("_call") and item.get("call_id"):
        arguments = next((item[key] for key in _ARGUMENTS if item.get(key)), "{}")
        tool = name(item, "name") or kind.removesuffix("_call")
        return Message("assistant", calls=[ToolCall(name(item, "call_id"), tool, arguments)])
    if kind.endswith("_call"):
        # The provider ran this one itself, and it is part of the reply.
        return Message("assistant", f"[{kind} {name(item, 'id')}]")
    role = name(item, "role")
    return Message(role, _text(item.get("content"), role)) if "role" in item else None


def _text(content: object, role: str = "") -> str:
    if isinstance(content, str):
        return content
    parts = records(content if isinstance(content, list) else [content])
    return joined((str(part["text"] if "text" in part else media(part)) for part in parts), role)
