"""The spans of one export request, each both as the engine reads it and as it was sent."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from loopstop_detection.span import Span
from loopstop_processor.otlp import protobuf_encoding
from loopstop_processor.otlp.limits import OF_A_REQUEST, Limits
from loopstop_processor.right_of_way import right_of_way

# The last moment that ClickHouse's DateTime64(9) can hold, in 2262.
_LATEST_NS = 2**63 - 1
_ERROR = trace_pb2.Status.STATUS_CODE_ERROR


@dataclass(slots=True)
class Received:
    span: Span
    original: trace_pb2.Span
    # A serialized ResourceSpans that holds the span's resource and scope, and no spans.
    envelope: bytes


@dataclass(slots=True)
class Batch:
    spans: list[Received] = field(default_factory=list)
    rejected: int = 0
    first_fault: str = ""

    def reject(self, fault: str) -> None:
        self.rejected += 1
        self.first_fault = self.first_fault or fault

    def add(self, request: ExportTraceServiceRequest) -> None:
        for group in request.resource_spans:
            resource = _attributes(group.resource.attributes)
            for scoped in group.scope_spans:
                envelope, scope = _envelope(group, scoped), scoped.scope.name
                for original in right_of_way.giving_way(scoped.spans):
                    span = _span(original, resource, scope)
                    if fault := _fault(span):
                        self.reject(fault)
                    else:
                        self.spans.append(Received(span, original, envelope))


def from_protobuf(body: bytes, limits: Limits = OF_A_REQUEST) -> Batch:
    batch = Batch()
    request = protobuf_encoding.parse(body, limits, batch.reject)
    batch.add(request)
    return batch


def _envelope(group: trace_pb2.ResourceSpans, scoped: trace_pb2.ScopeSpans) -> bytes:
    envelope = trace_pb2.ResourceSpans(schema_url=group.schema_url)
    empty = envelope.scope_spans.add(schema_url=scoped.schema_url)
    if group.HasField("resource"):
        envelope.resource.CopyFrom(group.resource)
    if scoped.HasField("scope"):
        empty.scope.CopyFrom(scoped.scope)
    return envelope.SerializeToString()


def _fault(span: Span) -> str:
    if len(span.trace_id) != 32 or not span.trace_id.strip("0"):
        return "a trace id must be 16 bytes, not all zero"
    if len(span.span_id) != 16 or not span.span_id.strip("0"):
        return "a span id must be 8 bytes, not all zero"
    if span.start_ns > _LATEST_NS or span.end_ns > _LATEST_NS:
        return "a span's time must be before the year 2262"
    return ""


def _span(span: trace_pb2.Span, resource: dict[str, Any], scope: str) -> Span:
    # Each reading of a field makes a Python object, so none is read twice.
    parent, events = span.parent_span_id, span.events
    return Span(
        span.trace_id.hex(),
        span.span_id.hex(),
        parent.hex() if any(parent) else "",
        span.name,
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        _attributes(span.attributes),
        resource,
        scope,
        span.status.code == _ERROR,
        [(event.name, _attributes(event.attributes)) for event in events] if events else (),
        span.dropped_attributes_count > 0,
    )


def _attributes(pairs: Sequence[KeyValue]) -> dict[str, Any]:
    # Most values are strings or counts. A slice is made in one call, where iterating takes one an item.
    return {pair.key: (one := pair.value).string_value or one.int_value or _value(one) for pair in pairs[:]}


def _value(value: AnyValue) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [item.string_value or _value(item) for item in value.array_value.values[:]]
        case "kvlist_value":
            return _attributes(value.kvlist_value.values)
        case "bytes_value":
            return value.bytes_value.hex()
        case scalar:
            return getattr(value, scalar)
