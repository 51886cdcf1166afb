"""The JSON that model APIs speak, one file for each. It changes far less often than their clients do."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import orjson

from loopstop._internal.exchange import Answer, Request
from loopstop_detection.dialects.attributes import MAPPINGS
from loopstop_detection.text import parse_json

Body = dict[str, Any]


class Format(Protocol):
    def read_request(self, body: Body) -> Request: ...

    def read_answer(self, body: Body) -> Answer:
        """`body` came whole, or was put together by `add_event`, perhaps only in part."""

    def add_event(self, body: Body, event: Body) -> bool:
        """Build up the answer from one event of a stream. Returns whether that was the last."""

    def tool_outputs(self, body: Body) -> Iterator[tuple[Body, str]]:
        """The record and key that hold each result that `read_request` finds, in the same order."""

    def add_words(self, body: Body, words: str) -> bool:
        """Put these at the end of a request, as the user's. Returns False if there is no place for them."""


def parsed(data: bytes | bytearray) -> Body:
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError:
        body = parse_json(data.decode("utf-8", "replace"))
    return body if isinstance(body, dict) else {}


def record(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, MAPPINGS) else {}


def joined(parts: Iterable[str], role: str = "") -> str:
    """A key that ran on from the part before would not be masked. A model's parts are one text, cut up."""
    return ("" if role == "assistant" else "\n").join(filter(None, parts))


def append(holder: Body, key: str, piece: object) -> None:
    if isinstance(piece, str):
        so_far = holder.get(key)
        holder[key] = so_far + piece if isinstance(so_far, str) else piece


def objects(value: object) -> list[Body]:
    """Those in a list, to be changed in place."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def add_to_messages(body: Body, words: str) -> bool:
    """Some servers want roles to alternate. A last message of the model's is a reply begun for it."""
    last = next(reversed(objects(body.get("messages"))), None)
    if last is None or last.get("role") == "assistant":
        return False
    if last.get("role") != "user":
        body["messages"].append({"role": "user", "content": words})
    elif isinstance(last.get("content"), list):
        last["content"].append({"type": "text", "text": words})
    else:
        append(last, "content", f"\n\n{words}")
    return True
