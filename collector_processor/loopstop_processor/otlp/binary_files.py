"""Trace files in protobuf, and the Collector's, which have a length before each request."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from google.protobuf.message import DecodeError
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData

from loopstop_processor.errors import BadTrace, TooLarge
from loopstop_processor.otlp import text_files
from loopstop_processor.otlp.batch import Batch, from_protobuf
from loopstop_processor.otlp.compression import ZSTD_MARK, inflate_some
from loopstop_processor.otlp.limits import Limits

_RESOURCE_SPANS_TAG = b"\n"
# That tag, a length, and the tag of a resource or a scope.
_PROTOBUF_OPENING = re.compile(rb"\n[\x80-\xff]{1,4}[\x01-\x7f][\n\x12]")
# Four bytes of length, the highest first, and then protobuf, JSON or zstd.
_FRAME_OPENING = re.compile(rb"(?:\0{4}){0,64}[\0-\x08].{3}(?:\n|\{|%b)" % re.escape(ZSTD_MARK), re.DOTALL)
_CUT = "it is cut short or damaged at byte {}; what came before was read"


def is_framed(content: bytes) -> bool:
    return bool(_FRAME_OPENING.match(content))


def is_protobuf(content: bytes) -> bool:
    if _PROTOBUF_OPENING.match(content):
        return True
    # Its first byte is a newline, and its second may be a brace: only parsing tells a short record from JSON.
    with suppress(BadTrace):
        batch = from_protobuf(content[: _record_end(content, 0)])
        return bool(batch.spans or batch.rejected)
    return False


def records(content: bytes, warn: Callable[[str], None]) -> Iterator[tuple[Batch, float]]:
    start = 0
    while end := _record_end(content, start):
        yield _located(content[start:end], start), end / len(content)
        start = end
    if start < len(content):
        warn(_CUT.format(start))


def frames(content: bytes, limit: int, warn: Callable[[str], None]) -> Iterator[tuple[Batch, float]]:
    """`limit` is for all that the frames inflate to."""
    start = 0
    while (end := start + 4 + int.from_bytes(content[start : start + 4], "big")) <= len(content):
        frame = content[start + 4 : end]
        if frame.startswith(ZSTD_MARK):
            frame, _ = inflate_some(frame, limit, zstd=True)
            limit -= len(frame)
        if frame.startswith(b"{"):
            yield from ((batch, end / len(content)) for batch, _ in text_files.requests(frame, warn))
        else:
            yield _located(frame, start), end / len(content)
        start = end
    if start < len(content):
        warn(_CUT.format(start))


def _record_end(content: bytes, start: int) -> int:
    """Where a ResourceSpans ends, or 0 if none is whole. It is a tag, a length in base 128, and the bytes."""
    digits = content[start + 1 : start + 6]
    width = next((i + 1 for i, byte in enumerate(digits) if byte < 0x80), 0)
    end = start + 1 + width + sum((byte & 0x7F) << 7 * i for i, byte in enumerate(digits[:width]))
    return end if content.startswith(_RESOURCE_SPANS_TAG, start) and width and end <= len(content) else 0


def _located(message: bytes, start: int) -> Batch:
    """Nothing marks a message as logs or metrics, and they may well parse as spans with no times."""
    try:
        batch = from_protobuf(message, Limits.of_recording(len(message)))
    except TooLarge:
        raise
    except BadTrace:
        if _is_another_signal(message):
            return Batch()
        raise BadTrace(f"it starts like OTLP protobuf, but is damaged after byte {start}") from None
    has_times = any(received.span.end_ns for received in batch.spans)
    return batch if has_times or not _is_another_signal(message) else Batch()


def _is_another_signal(message: bytes) -> bool:
    with suppress(DecodeError):
        logs = (scoped for group in LogsData.FromString(message).resource_logs for scoped in group.scope_logs)
        if any(
            one.time_unix_nano or one.observed_time_unix_nano for some in logs for one in some.log_records
        ):
            return True
    with suppress(DecodeError):
        groups = MetricsData.FromString(message).resource_metrics
        metrics = (one for group in groups for scoped in group.scope_metrics for one in scoped.metrics)
        return any(one.name and one.WhichOneof("data") for one in metrics)
    return False
