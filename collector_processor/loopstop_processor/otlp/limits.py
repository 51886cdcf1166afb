"""How much one request may hold.

Two bytes on the wire can take a hundred in memory, so values are counted before they are parsed. A body that
is too short to hold too many is not looked at, and most others are cleared by counting bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from loopstop_processor.errors import TooLarge
from loopstop_processor.otlp import wire
from loopstop_processor.right_of_way import right_of_way

MAX_SPANS = 100_000
MAX_VALUES = 2_000_000
MAX_ATTRIBUTE_BYTES = 32 << 20
MAX_RESOURCE_BYTES = 128 << 20

# No real value takes less room than this, with its key.
_BYTES_A_VALUE_IN_FILES = 16
_FIELDS_A_VALUE = 5
_JSON_MARKS_A_VALUE = 2
_SLICE = 1 << 20
_FIELDS_A_TURN = 1024
_LIST_TAGS = {tag for layout in wire.LAYOUTS.values() for tag in layout.lists}
# The high bit only says that a padded tag goes on.
_OTHER_BYTES = bytes(byte for byte in range(256) if byte & 0x7F not in _LIST_TAGS)


@dataclass(frozen=True, slots=True)
class Limits:
    spans: int = MAX_SPANS
    values: int = MAX_VALUES
    # The server stores a resource with each of its spans. A reader of files keeps it once for each scope.
    is_stored: bool = True

    @classmethod
    def of_recording(cls, size: int) -> "Limits":
        """A file may hold a month in one request, so its limits grow with it."""
        values = max(MAX_VALUES, size // _BYTES_A_VALUE_IN_FILES)
        return cls(spans=max(MAX_SPANS, values // 4), values=values, is_stored=False)

    def check_protobuf(self, body: bytes) -> None:
        if len(body) <= 2 * self.values or _most_values(body) <= self.values:
            return
        values = fields = 0

        def count(layout: wire.Layout, start: int, end: int, depth: int) -> None:
            nonlocal values, fields
            at = start
            try:
                for tag, content, at in wire.fields(body, start, end):
                    values += tag in layout.lists
                    fields += 1
                    if not fields % _FIELDS_A_TURN:
                        self.check_values(max(values, fields // _FIELDS_A_VALUE))
                        right_of_way.give_way()
                    if content < at and tag in layout.messages and depth < wire.MAX_DEPTH:
                        count(layout.messages[tag], content, at, depth + 1)
            except wire.Damaged:
                # The parser may get further than this did. If not, it is for the parser to say so.
                values += _most_values(body[at:end])

        count(wire.REQUEST, 0, len(body), 0)
        self.check_values(values)

    def check_json(self, body: bytes) -> None:
        most = _JSON_MARKS_A_VALUE * self.values
        if len(body) <= most or _marks(body) <= most:
            return
        # With these gone, each quote opens or closes a string.
        plain = body.replace(b"\\\\", b"").replace(b'\\"', b"")
        in_string = marks = 0
        for start in range(0, len(plain), _SLICE):
            right_of_way.give_way()
            runs = plain[start : start + _SLICE].split(b'"')
            marks += _marks(b"".join(runs[in_string::2]))
            in_string = (in_string + len(runs) - 1) % 2
            self.check_values(marks // _JSON_MARKS_A_VALUE)

    def check_values(self, count: int) -> None:
        if count > self.values:
            what = f"{self.values:,} spans, attributes and other values"
            raise TooLarge(f"it holds more than the limit of {what}{self._advice()}")

    def check_spans(self, count: int) -> None:
        if count > self.spans:
            raise TooLarge(f"it holds more than the limit of {self.spans:,} spans{self._advice()}")

    def check_parsed(
        self, request: ExportTraceServiceRequest, size: int, reject: Callable[[str], None]
    ) -> None:
        """Takes out each span that has too large an attribute. `size` is that of the request as it came."""
        spans, room = 0, max(MAX_RESOURCE_BYTES, 2 * size)
        for group in request.resource_spans:
            resource_bytes = group.resource.ByteSize() + len(group.schema_url)
            # A resource or a scope with no spans is as much work as a span.
            spans += not group.scope_spans
            for scoped in group.scope_spans:
                spans += (own := len(scoped.spans) or 1)
                self.check_spans(spans)
                envelope_bytes = resource_bytes + scoped.scope.ByteSize() + len(scoped.schema_url)
                room -= envelope_bytes * (own if self.is_stored else 1)
                if room < 0:
                    raise TooLarge(
                        "its resources and scopes, once for each of their spans, come to more than the limit "
                        f"of {MAX_RESOURCE_BYTES >> 20} MiB{self._advice()}"
                    )
                for at in reversed(range(len(scoped.spans) if size > MAX_ATTRIBUTE_BYTES else 0)):
                    if _has_huge_attribute(scoped.spans[at]):
                        del scoped.spans[at]
                        reject(f"an attribute must be no larger than {MAX_ATTRIBUTE_BYTES >> 20} MiB")
            self.check_spans(spans)

    def _advice(self) -> str:
        return "; send smaller batches" if self.is_stored else ""


OF_A_REQUEST = Limits()


def _most_values(protobuf: bytes) -> int:
    """Each item of a list starts with that list's tag. Text holds such bytes too, but few."""
    return len(protobuf.translate(None, _OTHER_BYTES))


def _marks(text: bytes) -> int:
    """One of these comes before each value in JSON."""
    return text.count(b",") + text.count(b"[") + text.count(b"{")


def _has_huge_attribute(span: Span) -> bool:
    pairs = chain(span.attributes, (pair for event in span.events for pair in event.attributes))
    return span.ByteSize() > MAX_ATTRIBUTE_BYTES and any(
        pair.value.ByteSize() > MAX_ATTRIBUTE_BYTES for pair in pairs
    )
