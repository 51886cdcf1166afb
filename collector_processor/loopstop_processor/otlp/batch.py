"""The spans of one export request, each both as the engine reads it and as it was sent."""

from collections.abc import Iterable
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
                envelope = _envelope(group, scoped)
                for original in scoped.spans:
                    right_of_way.give_way()
                    if fault := _fault(original):
                        self.reject(fault)
                    else:
                        span = _span(original, resource, scoped.scope.name)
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


def _fault(span: trace_pb2.Span) -> str:
    if len(span.trace_id) != 16 or not any(span.trace_id):
        return "a trace id must be 16 bytes, not all zero"
    if len(span.span_id) != 8 or not any(span.span_id):
        return "a span id must be 8 bytes, not all zero"
    if max(span.start_time_unix_nano, span.end_time_unix_nano) > _LATEST_NS:
        return "a span's time must be before the year 2262"
    return ""


def _span(span: trace_pb2.Span, resource: dict[str, Any], scope: str) -> Span:
    return Span(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex() if any(span.parent_span_id) else "",
        name=span.name,
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        attributes=_attributes(span.attributes),
        resource=resource,
        scope=scope,
        error=span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        events=[(event.name, _attributes(event.attributes)) for event in span.events],
        cut_short=span.dropped_attributes_count > 0,
    )


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    # Most values are strings, and asking for the string first saves a call for each of them.
    return {pair.key: pair.value.string_value or _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _attributes(value.kvlist_value.values)
        case "bytes_value":
            return value.bytes_value.hex()
        case scalar:
            return getattr(value, scalar)
