"""OTLP's protobuf. Its parser refuses a whole request for one bad span, so such a request is mended."""

from collections.abc import Callable
from contextlib import suppress

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from loopstop_processor.errors import BadTrace
from loopstop_processor.otlp import wire
from loopstop_processor.otlp.limits import Limits
from loopstop_processor.right_of_way import right_of_way

TOO_DEEP = f"a span must be nested no deeper than {wire.MAX_DEPTH} messages"

# The tags of `resource_spans`, `scope_spans` and `spans`, from the inside out.
_WAY_TO_A_SPAN = (0x12, 0x12, 0x0A)
# With one sign for every bad byte, two binary results that differ would look like a repeat.
_AS_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


def parse(body: bytes, limits: Limits, reject: Callable[[str], None]) -> ExportTraceServiceRequest:
    """The request, without the spans that `reject` hears of."""
    limits.check_protobuf(body)
    try:
        request = ExportTraceServiceRequest.FromString(body)
    except DecodeError:
        request = _mended(body, limits, reject)
    # Protobuf skips fields that it does not know, so much that is no trace parses as an empty one.
    if body and not request.resource_spans:
        raise BadTrace("it is not an OTLP trace request in protobuf: it holds no resource_spans")
    limits.check_parsed(request, len(body), reject)
    return request


def _mended(body: bytes, limits: Limits, reject: Callable[[str], None]) -> ExportTraceServiceRequest:
    mending = _Mending(body, limits)
    with suppress(wire.Damaged, DecodeError):
        request = ExportTraceServiceRequest.FromString(mending.message(wire.REQUEST, 0, len(body), 0))
        spans = (span for group in request.resource_spans for one in group.scope_spans for span in one.spans)
        # Logs and metrics are laid out much like traces, and can be mended into nonsense.
        if TOO_DEEP in mending.faults or any(len(span.trace_id) == 16 for span in spans):
            for fault in mending.faults:
                reject(fault)
            return request
    raise BadTrace("it is not an OTLP trace request in protobuf, or it is cut short")


class _TooDeep(wire.Damaged):
    pass


class _Mending:
    def __init__(self, body: bytes, limits: Limits) -> None:
        self.faults: list[str] = []
        self._body = body
        self._limits = limits
        self._spans = self._fields = 0

    def message(self, layout: wire.Layout, start: int, end: int, depth: int) -> bytes:
        """The message with all its text in UTF-8, and without the spans that cannot be read even then."""
        if depth > wire.MAX_DEPTH:
            raise _TooDeep
        mended = bytearray()
        for tag, first, last in wire.fields(self._body, start, end):
            right_of_way.give_way()
            self._fields += 1
            self._limits.check_values(self._fields)
            content: bytes | None
            if (inner := layout.messages.get(tag)) is wire.SPAN:
                content = self._span(first, last, depth + 1)
            elif inner:
                content = self.message(inner, first, last, depth + 1)
            else:
                content = self._body[first:last]
                content = _in_utf_8(content) if tag in layout.texts else content
            if content is not None:
                mended += wire.field(tag, content)
        return bytes(mended)

    def _span(self, start: int, end: int, depth: int) -> bytes | None:
        self._spans += 1
        self._limits.check_spans(self._spans)
        fault = "a span's protobuf is damaged"
        try:
            if _is_readable(span := self._body[start:end]):
                return span
            if _is_readable(span := self.message(wire.SPAN, start, end, depth)):
                return span
        except wire.Damaged as damage:
            fault = TOO_DEEP if isinstance(damage, _TooDeep) else fault
        self.faults.append(fault)
        return None


def _is_readable(span: bytes) -> bool:
    # In a request of its own, since the levels above it count towards its depth.
    for tag in _WAY_TO_A_SPAN:
        span = wire.field(tag, span)
    try:
        ExportTraceServiceRequest.FromString(span)
    except DecodeError:
        return False
    return True


def _in_utf_8(text: bytes) -> bytes:
    try:
        text.decode()
    except UnicodeDecodeError:
        return text.decode("utf-8", "surrogateescape").translate(_AS_LATIN_1).encode()
    return text
