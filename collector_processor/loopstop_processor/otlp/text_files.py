"""Trace files in JSON: one request, an array of them, or one a line."""

import codecs
import json
import re
from collections.abc import Callable, Iterator

from loopstop_processor.errors import BadTrace, NoTrace
from loopstop_processor.otlp import json_encoding
from loopstop_processor.otlp.batch import Batch
from loopstop_processor.otlp.limits import Limits

# Files that were joined have a byte order mark in the middle, and DOS's `copy` ends one with Ctrl-Z.
_CONTENT = re.compile(r"[^\s\ufeff\x1a]")
_IN_ARRAY = re.compile(r"[^\s,]")
_CLOSING = re.compile(r"[\]}]")
_NAMES_SPANS = re.compile(r'"resource(?:Spans|_spans)"')
_OTHER_SIGNAL = re.compile(r"resource_?(?:logs|metrics|profiles)", re.IGNORECASE)
_OPENING = 4096


def requests(content: bytes, warn: Callable[[str], None]) -> Iterator[tuple[Batch, float]]:
    encoding = json.detect_encoding(content)
    opening = content[:_OPENING].decode(encoding, "replace")
    if (first := _CONTENT.search(opening)) and first.group() not in "{[":
        raise NoTrace("it is not an OTLP trace: neither protobuf nor JSON")
    is_otlp = bool(_NAMES_SPANS.search(opening))
    limits = Limits.of_recording(len(content))
    try:
        text = _decoded(content, encoding)
        limits.check_json(content if encoding.startswith("utf-8") else text.encode())
        for piece in _requests(text, limits, warn):
            is_otlp |= bool(piece[0].spans)
            yield piece
    except BadTrace as error:
        # A README may open with a bracket too.
        raise (BadTrace if is_otlp else NoTrace)(str(error)) from None


def _decoded(content: bytes, encoding: str) -> str:
    try:
        # A file cut inside its last character is still read up to there.
        return codecs.getincrementaldecoder(encoding)().decode(content)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise BadTrace(f"line {line} is not {error.encoding} text; save the file as UTF-8") from None


def _requests(text: str, limits: Limits, warn: Callable[[str], None]) -> Iterator[tuple[Batch, float]]:
    end, in_array, any_read = 0, False, False
    while found := (_IN_ARRAY if in_array else _CONTENT).search(text, end):
        start, batch = found.start(), Batch()
        if found.group() == ("]" if in_array else "["):
            end, in_array = found.end(), not in_array
            continue
        try:
            document, end = json_encoding.read_value(text, start)
            if not (isinstance(document, dict) and _is_another_signal(document)):
                json_encoding.add_request(batch, document, end - start, limits)
        except json.JSONDecodeError as error:
            if not any_read or not _is_cut(error):
                raise BadTrace(f"it is not valid JSON: {error}") from None
            before = "requests" if in_array else "lines"
            warn(f"line {_line(text, start)} is cut short; the {before} before it were read")
            return
        except BadTrace as error:
            raise BadTrace(f"line {_line(text, start)}: {error}" if start else str(error)) from None
        any_read = True
        yield batch, end / len(text)
    if in_array:
        warn(f"line {_line(text, end)} is cut short; the requests before it were read")


def _is_cut(error: json.JSONDecodeError) -> bool:
    """Whether the text only ends too soon, as against going on after a fault."""
    return error.msg.startswith("Unterminated string") or not _CLOSING.search(error.doc, error.pos)


def _is_another_signal(document: dict[str, object]) -> bool:
    has_spans = document.keys() & {"resourceSpans", "resource_spans"}
    return not has_spans and any(map(_OTHER_SIGNAL.fullmatch, document))


def _line(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1
