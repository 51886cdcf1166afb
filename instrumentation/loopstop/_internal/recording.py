"""Keeping spans in a file, as OTLP that `loopstop analyze` reads."""

import base64
from pathlib import Path

import orjson
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from loopstop._internal.errors import warn_once
from loopstop._internal.privacy.export import Outgoing

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_OPENING = b'{"resourceSpans"'


def prepare(path: Path) -> None:
    """Create the file if it is new. Raises ValueError if it cannot be added to without harm."""
    try:
        path.touch(mode=0o600)
        with path.open("a+b") as file:
            file.seek(0)
            opening = file.read(4096)
    except OSError as error:
        raise ValueError(f"cannot record to {path}: {error.strerror or error}") from None
    is_protobuf = opening.startswith(b"\n") and b"\n\x0cservice.name\x12" in opening
    if opening and not (opening.startswith(_JSON_OPENING) if _wants_json(path) else is_protobuf):
        raise ValueError(f"cannot record to {path}: it exists and is not a recording")


def append(path: Path, outgoing: Outgoing) -> None:
    """Written at once, like a log line, so that it outlives a process that is ended without warning.

    Each span is one write, so that processes can share a file. Protobuf requests join end to end.
    """
    if (span := outgoing.span()) is None:
        return
    request = encode_spans([span])
    try:
        with path.open("ab") as file:
            file.write(_json_line(request) if _wants_json(path) else request.SerializeToString())
    except OSError as error:
        warn_once("record", f"Loopstop cannot record to {path}: {error.strerror}.")


def _wants_json(path: Path) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES


def _json_line(request: ExportTraceServiceRequest) -> bytes:
    document = MessageToDict(request, use_integers_for_enums=True)
    for group in document["resourceSpans"]:
        for scoped in group["scopeSpans"]:
            for span in scoped["spans"]:
                for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
                    span[key] = base64.b64decode(span[key]).hex()
    return orjson.dumps(document, option=orjson.OPT_APPEND_NEWLINE)
