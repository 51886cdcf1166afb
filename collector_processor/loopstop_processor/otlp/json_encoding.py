"""OTLP's JSON, which is protobuf's JSON but for its ids."""

import base64
import json
import re
from typing import Any

import orjson
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from loopstop_detection.text import encodable, printable
from loopstop_processor.errors import BadTrace
from loopstop_processor.otlp import wire
from loopstop_processor.otlp.batch import Batch
from loopstop_processor.otlp.limits import OF_A_REQUEST, Limits
from loopstop_processor.otlp.protobuf_encoding import TOO_DEEP
from loopstop_processor.right_of_way import right_of_way

_ID_KEYS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")
# Ids are hex by the specification and base64 from some senders. No base64 id has one of these lengths.
_HEX_ID = re.compile(r"[0-9a-fA-F]{16}|[0-9a-fA-F]{32}")
# What is stored must parse again as protobuf, within its request.
_DEPTH_BELOW_SCOPES = wire.MAX_DEPTH - 2
_PARSE_ERRORS = (json_format.Error, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


def from_json(body: bytes) -> Batch:
    OF_A_REQUEST.check_json(body)
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:
        try:
            text = body.decode("utf-8-sig")
            document, end = read_value(text, len(text) - len(text.lstrip()))
        except UnicodeDecodeError as error:
            raise BadTrace(f"it is not JSON: byte {error.start} is not UTF-8") from None
        except json.JSONDecodeError as error:
            raise BadTrace(f"it is not valid JSON: {error}") from None
        if text[end:].strip():
            raise BadTrace(f"it is not valid JSON: more follows character {end}") from None
    batch = Batch()
    add_request(batch, document, len(body), OF_A_REQUEST)
    return batch


def read_value(text: str, start: int) -> tuple[Any, int]:
    """The JSON value at `start`, and where it ends. A lone surrogate or a NaN does not spoil it."""
    try:
        value, end = json.JSONDecoder(parse_constant=str).raw_decode(text, start)
        if re.search(r"\\u[dD][89a-fA-F]", text[start:end]):
            value = json.loads(encodable(json.dumps(value, ensure_ascii=False)))
    except RecursionError:
        raise BadTrace("its JSON is nested too deeply") from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BadTrace("its JSON holds a number too long to read") from None
    return value, end


def add_request(batch: Batch, document: object, size: int, limits: Limits) -> None:
    """Add one request's spans. A span that cannot be read is rejected by itself."""
    if not isinstance(document, dict):
        raise BadTrace("it is JSON, but an OTLP trace request is an object with resourceSpans")
    if document and not document.keys() & {"resourceSpans", "resource_spans"}:
        found = printable(", ".join(document), 80)
        raise BadTrace(f"it is JSON, but not an OTLP trace request: it has {found} and no resourceSpans")
    request, count = ExportTraceServiceRequest(), 0
    for group in _take(document, "resourceSpans", "resource_spans"):
        scopes = _take(group, "scopeSpans", "scope_spans")
        limits.check_spans(count := count + (not scopes))
        parsed_group = _parse(group, request.resource_spans.add())
        for scoped in scopes:
            spans = _take(scoped, "spans")
            limits.check_spans(count := count + (len(spans) or 1))
            parsed_spans = _parse(scoped, parsed_group.scope_spans.add()).spans
            for span in spans:
                right_of_way.give_way()
                try:
                    _parse(_with_base64_ids(span), parsed_spans.add())
                except BadTrace as fault:
                    del parsed_spans[-1]
                    batch.reject(str(fault))
    limits.check_parsed(request, size, batch.reject)
    batch.add(request)


def _take(record: object, *spellings: str) -> list[Any]:
    if not isinstance(record, dict):
        raise BadTrace(f"what should hold {spellings[0]} is not a JSON object")
    items: object = next((record.pop(key) for key in spellings if record.get(key) is not None), [])
    if not isinstance(items, list):
        raise BadTrace(f"{spellings[0]} is not a JSON array")
    return items


def _parse(record: Any, message: Any) -> Any:
    try:
        return json_format.ParseDict(record, message, True, max_recursion_depth=_DEPTH_BELOW_SCOPES)
    except _PARSE_ERRORS as error:
        raise BadTrace(TOO_DEEP if "too deep" in str(error) else printable(str(error), 200)) from None


def _with_base64_ids(span: object) -> object:
    if isinstance(span, dict):
        links = span.get("links")
        for record in (span, *(links if isinstance(links, list) else ())):
            for key in _ID_KEYS if isinstance(record, dict) else ():
                if isinstance(value := record.get(key), str) and _HEX_ID.fullmatch(value):
                    record[key] = base64.b64encode(bytes.fromhex(value)).decode()
    return span
