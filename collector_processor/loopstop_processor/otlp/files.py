"""Trace files. The content decides the format, never the name."""

from collections.abc import Callable, Iterator
from pathlib import Path

from loopstop_processor.errors import BadTrace, NoTrace
from loopstop_processor.otlp import binary_files, text_files
from loopstop_processor.otlp.batch import Batch
from loopstop_processor.otlp.compression import GZIP_MARK, ZSTD_MARK, inflate_some

MAX_INFLATED_BYTES = 2 << 30
_CUT_BETWEEN_REQUESTS = "its compressed data is cut short; what came before was read"

Warn = Callable[[str], None]
# Some of a file's spans, and the share of the file that has been read with them.
Piece = tuple[Batch, float]


def read_file(path: Path, warn: Warn) -> Batch:
    """All the spans of a file at once."""
    return Batch([received for batch, _ in pieces(path.read_bytes, warn) for received in batch.spans])


def pieces(read: Callable[[], bytes], warn: Warn) -> Iterator[Piece]:
    """Read protobuf, JSON, a JSON array, JSON Lines or the Collector's frames, compressed or not."""
    try:
        content, is_whole = read(), True
    except OSError as error:
        raise BadTrace((error.strerror or str(error)).lower()) from None
    if content.startswith((GZIP_MARK, ZSTD_MARK)):
        content, is_whole = inflate_some(content, MAX_INFLATED_BYTES, zstd=content.startswith(ZSTD_MARK))
    spans, rejected, fault = 0, 0, ""
    cuts: list[str] = []
    try:
        for batch, share in _in_any_form(content, cuts.append):
            spans, rejected, fault = (
                spans + len(batch.spans),
                rejected + batch.rejected,
                fault or batch.first_fault,
            )
            yield batch, share
    except BadTrace:
        if is_whole or spans:
            raise
    if not spans and rejected:
        raise BadTrace(f"none of its spans is valid: {fault}")
    if not is_whole:
        cuts = [f"{cut} (the compressed data ends there)" for cut in cuts] or [_CUT_BETWEEN_REQUESTS]
    if not spans:
        raise (
            BadTrace("it is cut short before its first whole request") if cuts else NoTrace("it has no spans")
        )
    for cut in cuts:
        warn(cut)
    if rejected:
        warn(f"{rejected} span(s) left out: {fault}")


def _in_any_form(content: bytes, warn: Warn) -> Iterator[Piece]:
    if binary_files.is_framed(content):
        return binary_files.frames(content, MAX_INFLATED_BYTES, warn)
    if binary_files.is_protobuf(content):
        return binary_files.records(content, warn)
    return text_files.requests(content, warn)
