"""The JSON that model APIs speak, one file for each. It changes far less often than their clients do."""

from collections.abc import Mapping
from typing import Any, Protocol

from loopstop._internal.exchange import Answer, Request
from loopstop_detection.text import parse_json

Body = dict[str, Any]


class Format(Protocol):
    def read_request(self, body: Body) -> Request: ...

    def read_answer(self, body: Body) -> Answer:
        """`body` came whole, or was put together by `add_event`, perhaps only in part."""

    def add_event(self, body: Body, event: Body) -> bool:
        """Build up the answer from one event of a stream. Returns whether that was the last."""


def parsed(data: bytes | bytearray) -> Body:
    body = parse_json(data.decode("utf-8", "replace"))
    return body if isinstance(body, dict) else {}


def record(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def append(holder: Body, key: str, piece: object) -> None:
    if isinstance(piece, str):
        holder[key] = (holder.get(key) or "") + piece
