"""The answers that OTLP over HTTP and over gRPC share."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from loopstop_processor.errors import BadTrace, TooLarge
from loopstop_processor.otlp.compression import inflate
from loopstop_processor.pipeline import Stored

_COUNTED_BYTES = 1 << 20
_counting = asyncio.Semaphore(2)


def traces_answer(stored: Stored) -> Message:
    answer = ExportTraceServiceResponse()
    if stored.rejected:
        answer.partial_success.rejected_spans = stored.rejected
        answer.partial_success.error_message = stored.first_fault
    return answer


@dataclass(frozen=True)
class DeclinedSignal:
    """A signal that is not kept. A partial success says so, where an error would be retried or alarm."""

    name: str
    grpc_service: str
    request: type[Message]
    answer: Callable[[Any], Message]

    async def decline(self, body: bytes, is_json: bool = False, compressed: bool = False) -> Message:
        """It is parsed only to count what is dropped. Where that would take much, there is no count."""
        if len(body) <= _COUNTED_BYTES and not _counting.locked():
            async with _counting:
                with suppress(TooLarge):
                    return await asyncio.to_thread(lambda: self.answer(self._read(body, is_json, compressed)))
        return self.answer(self.request())

    def _read(self, body: bytes, is_json: bool, compressed: bool) -> Message:
        content = inflate(body, _COUNTED_BYTES) if compressed else body
        try:
            if is_json:
                return json_format.Parse(content, self.request(), ignore_unknown_fields=True)
            return self.request.FromString(content)
        except (json_format.Error, DecodeError, UnicodeDecodeError):
            raise BadTrace(f"it is not an OTLP {self.name} request") from None


def _decline_logs(request: logs.ExportLogsServiceRequest) -> Message:
    answer = logs.ExportLogsServiceResponse()
    answer.partial_success.error_message = "Loopstop takes traces only: logs are not kept"
    answer.partial_success.rejected_log_records = sum(
        len(scoped.log_records) for group in request.resource_logs for scoped in group.scope_logs
    )
    return answer


def _decline_metrics(request: metrics.ExportMetricsServiceRequest) -> Message:
    answer = metrics.ExportMetricsServiceResponse()
    answer.partial_success.error_message = "Loopstop takes traces only: metrics are not kept"
    answer.partial_success.rejected_data_points = sum(
        len(getattr(metric, data).data_points)
        for group in request.resource_metrics
        for scoped in group.scope_metrics
        for metric in scoped.metrics
        if (data := metric.WhichOneof("data"))
    )
    return answer


DECLINED = (
    DeclinedSignal(
        "logs",
        "opentelemetry.proto.collector.logs.v1.LogsService",
        logs.ExportLogsServiceRequest,
        _decline_logs,
    ),
    DeclinedSignal(
        "metrics",
        "opentelemetry.proto.collector.metrics.v1.MetricsService",
        metrics.ExportMetricsServiceRequest,
        _decline_metrics,
    ),
)
