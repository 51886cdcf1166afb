"""What a model was asked and what it answered, in no provider's words, and the span that says so."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from loopstop._internal.content import CUT_MARK, MAX_CHARACTERS, as_text
from loopstop_detection.messages import Message

HISTORY = "gen_ai.input.messages"
MAX_HISTORY_CHARACTERS = 2 << 20


@dataclass(slots=True)
class Request:
    model: str
    messages: Sequence[Message]
    provider: str = ""
    # Whether the provider can keep the history, and its name for the reply or conversation that this follows.
    kept: bool = False
    follows: str = ""
    host: str = ""
    # The caller's own object for the last message, if it is known.
    newest: object = None


@dataclass(slots=True)
class Answer:
    """What is not known is None. Input tokens include the cached ones."""

    reply: Message | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    model: str = ""
    id: str = ""
    finish_reason: str = ""


def model_attributes(request: Request, answer: Answer) -> dict[str, Any]:
    """In OpenTelemetry's GenAI conventions."""
    output = answer.reply and {**_record(answer.reply), "finish_reason": answer.finish_reason}
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": request.provider,
        "gen_ai.request.model": request.model,
        "server.address": request.host,
        HISTORY: _history(request.messages),
        "gen_ai.output.messages": output and f"[{_json(output)}]",
        "gen_ai.response.model": answer.model,
        "gen_ai.response.id": answer.id,
        "gen_ai.response.finish_reasons": (answer.finish_reason,) if answer.finish_reason else None,
        "gen_ai.usage.input_tokens": answer.input_tokens,
        "gen_ai.usage.output_tokens": answer.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": answer.cache_read_tokens or None,
        "gen_ai.usage.cache_write.input_tokens": answer.cache_write_tokens or None,
    }
    return {key: value for key, value in attributes.items() if value not in (None, "")}


def is_whole(history: str) -> bool:
    """Whether the attribute holds all of every message."""
    return len(history) < MAX_CHARACTERS or (
        len(history) < MAX_HISTORY_CHARACTERS and CUT_MARK not in history
    )


def _history(messages: Sequence[Message]) -> str:
    """The newest messages that fit. The older ones are in earlier spans."""
    kept, room = [], MAX_HISTORY_CHARACTERS
    for message in reversed(messages):
        if room < 0:
            break
        kept.append(_json(_record(message)))
        room -= len(kept[-1])
    return f"[{','.join(reversed(kept))}]"


def _record(message: Message) -> dict[str, Any]:
    parts: list[dict[str, Any]] = [
        {"type": "tool_call_response", "id": result.call_id, "response": as_text(result.content)}
        for result in message.results
    ]
    if message.text:
        parts.append({"type": "text", "content": as_text(message.text)})
    parts += (
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": as_text(call.arguments)}
        for call in message.calls
    )
    return {"role": message.role, "parts": parts}


def _json(record: dict[str, Any]) -> str:
    try:
        return orjson.dumps(record).decode()
    except TypeError:
        # A lone surrogate, which this writer escapes.
        return json.dumps(record)
