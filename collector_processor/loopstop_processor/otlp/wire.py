"""Protobuf's wire format, read by hand where its parser would take too much memory or give up too soon."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message_factory import GetMessageClass
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

# Messages within messages, below the request. Protobuf's own parsers stop here.
MAX_DEPTH = 100

_VARINT, _SIZED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class Damaged(ValueError):
    """Bytes that are no message."""


class Layout:
    """A kind of message: the tags of the fields that hold messages or text, and of those that repeat."""

    def __init__(self, descriptor: Any, known: dict[str, "Layout"]) -> None:
        known[descriptor.full_name] = self
        self.messages: dict[int, Layout] = {}
        self.texts: set[int] = set()
        self.lists: set[int] = set()
        blank = GetMessageClass(descriptor)()
        for field in descriptor.fields:
            tag = field.number << 3 | _SIZED
            if inner := field.message_type:
                self.messages[tag] = known.get(inner.full_name) or Layout(inner, known)
            elif field.type == field.TYPE_STRING:
                self.texts.add(tag)
            if hasattr(getattr(blank, field.name), "extend"):
                self.lists.add(tag)


LAYOUTS: dict[str, Layout] = {}
REQUEST = Layout(ExportTraceServiceRequest.DESCRIPTOR, LAYOUTS)
SPAN = LAYOUTS["opentelemetry.proto.trace.v1.Span"]


def fields(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The tag of each field of a message, and where its content starts and ends."""
    while at < end:
        tag, at = _varint(data, at, end)
        if tag & 7 == _SIZED:
            size, start = _varint(data, at, end)
            at = start + size
        elif tag & 7 == _VARINT:
            start, at = at, _varint(data, at, end)[1]
        elif tag & 7 in _FIXED_WIDTHS:
            start, at = at, at + _FIXED_WIDTHS[tag & 7]
        else:
            raise Damaged
        if at > end:
            raise Damaged
        yield tag, start, at


def field(tag: int, content: bytes) -> bytes:
    return b"".join((_encoded(tag), _encoded(len(content)) if tag & 7 == _SIZED else b"", content))


def _varint(data: bytes, at: int, end: int) -> tuple[int, int]:
    if at < end and data[at] < 0x80:
        return data[at], at + 1
    number = 0
    for width, byte in enumerate(data[at : min(at + 10, end)]):
        number |= (byte & 0x7F) << 7 * width
        if byte < 0x80:
            return number, at + width + 1
    raise Damaged


def _encoded(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*digits, number))
