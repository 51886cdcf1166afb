"""Trace files. The content decides the format, never the name."""

import codecs
import json
import re
from collections.abc import Callable
from pathlib import Path

from loopstop_processor.errors import BadTrace
from loopstop_processor.otlp import json_encoding
from loopstop_processor.otlp.batch import Batch, from_protobuf
from loopstop_processor.otlp.compression import inflate

MAX_INFLATED_BYTES = 2 << 30

_CONTENT = re.compile(r"[^\s\ufeff]")
_ENCODINGS = ((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"), (b"", "utf-8-sig"))
_RESOURCE_SPANS_TAG = b"\n"
# That tag, a length, and the tag of a resource or a scope.
_PROTOBUF_OPENING = re.compile(rb"\n[\x80-\xff]{1,4}[\x01-\x7f][\n\x12]")


def read_file(path: Path, warn: Callable[[str], None]) -> Batch:
    """Read protobuf, JSON, a JSON array of requests or JSON Lines, gzipped or not."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadTrace((error.strerror or str(error)).lower()) from None
    if content.startswith(b"\x1f\x8b"):
        content = inflate(content, MAX_INFLATED_BYTES)
    batch = _read(content, warn)
    if not batch.spans:
        raise BadTrace(
            f"none of its spans is valid: {batch.first_fault}" if batch.rejected else "it has no spans"
        )
    if batch.rejected:
        warn(f"{batch.rejected} span(s) left out: {batch.first_fault}")
    return batch


def _read(content: bytes, warn: Callable[[str], None]) -> Batch:
    # Protobuf's first byte is a newline, and its second may be a brace: only parsing tells it from JSON.
    if content.startswith(_RESOURCE_SPANS_TAG) and (batch := _read_protobuf(content, warn)):
        return batch
    if _PROTOBUF_OPENING.match(content):
        raise BadTrace("it starts like OTLP protobuf, but is cut short or damaged")
    encoding = next(name for mark, name in _ENCODINGS if content.startswith(mark))
    first = _CONTENT.search(content[:4096].decode(encoding, "replace"))
    if first and first.group() not in "{[":
        raise BadTrace("it is not an OTLP trace: neither protobuf nor JSON")
    try:
        # A file cut inside its last character is still read up to there.
        return _read_json(codecs.getincrementaldecoder(encoding)().decode(content), warn)
    except UnicodeDecodeError as error:
        raise BadTrace(f"it is not an OTLP trace: byte {error.start} is not {error.encoding}") from None


def _read_protobuf(content: bytes, warn: Callable[[str], None]) -> Batch | None:
    whole = _whole_records(content)
    try:
        batch = from_protobuf(content[:whole])
    except BadTrace:
        return None
    if not batch.spans and not batch.rejected:
        return None
    if whole < len(content):
        warn(f"it is cut short or damaged at byte {whole}; what came before was read")
    return batch


def _whole_records(content: bytes) -> int:
    """How many bytes are complete ResourceSpans. Each is a tag, a length in base 128, and that many bytes."""
    end = 0
    while content[end : end + 1] == _RESOURCE_SPANS_TAG:
        digits = content[end + 1 : end + 6]
        width = next((i + 1 for i, byte in enumerate(digits) if byte < 0x80), 0)
        length = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(digits[:width]))
        if not width or end + 1 + width + length > len(content):
            break
        end += 1 + width + length
    return end


def _read_json(text: str, warn: Callable[[str], None]) -> Batch:
    batch, end = Batch(), 0
    while found := _CONTENT.search(text, end):
        start = found.start()
        try:
            document, end = json_encoding.read_value(text, start)
            for request in document if isinstance(document, list) else [document]:
                json_encoding.add_request(batch, request)
        except json.JSONDecodeError as error:
            if not batch.spans or "\n" in text[start:].rstrip():
                raise BadTrace(f"it is not valid JSON: {error}") from None
            warn(f"line {_line(text, start)} is cut short; the lines before it were read")
            break
        except BadTrace as error:
            raise BadTrace(f"line {_line(text, start)}: {error}" if start else str(error)) from None
    return batch


def _line(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1
