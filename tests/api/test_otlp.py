import gzip
import json

import grpc
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.logs.v1.logs_service_pb2_grpc import LogsServiceStub
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2_grpc import MetricsServiceStub
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.traces import Agent, document, protobuf

EXPORTERS = {
    "http": lambda server: HttpExporter(f"{server.url}/v1/traces"),
    "http gzip": lambda server: HttpExporter(f"{server.url}/v1/traces", compression=Compression.Gzip),
    "grpc": lambda server: GrpcExporter(f"127.0.0.1:{server.grpc_port}", insecure=True),
    "grpc gzip": lambda server: GrpcExporter(
        f"127.0.0.1:{server.grpc_port}", insecure=True, compression=grpc.Compression.Gzip
    ),
}
LOGS = logs.ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": [{}, {}]}]}])
METRICS = metrics.ExportMetricsServiceRequest(
    resource_metrics=[{"scope_metrics": [{"metrics": [{"gauge": {"data_points": [{}, {}, {}]}}]}]}]
)


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as opened:
        yield opened


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_the_sdks_own_exporters_work_unchanged(server, session_id, exporter):
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(EXPORTERS[exporter](server)))
    tracer = provider.get_tracer("tests")
    call = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.call.arguments": "{}",
        "gen_ai.tool.call.result": "no",
    }
    with tracer.start_as_current_span("agent", attributes={"gen_ai.conversation.id": session_id}):
        for _ in range(5):
            tracer.start_span("execute_tool search", attributes=call).end()
    provider.shutdown()
    report = server.report(session_id)
    assert (report["verdict"], report["tool_calls"], report["spans"]) == ("kill", 5, 6)


def test_json_may_come_gzipped_and_in_chunks_and_is_answered_in_json(server, session_id):
    body = gzip.compress(json.dumps(document(Agent(session_id).loop(2).spans)).encode())
    chunked = iter([body[:100], body[100:]])
    response = server.export(chunked, "application/json; charset=utf-8", **{"Content-Encoding": "gzip"})
    assert (response.status_code, response.json()) == (200, {})
    assert server.report(session_id)["spans"] == 4


def test_bad_spans_are_counted_and_the_rest_are_stored(server, session_id):
    spans = Agent(session_id).loop(2).spans
    spans[0].trace_id = b"short"
    spans[1].end_time_unix_nano = 2**64 - 1
    answer = ExportTraceServiceResponse.FromString(server.export(protobuf(spans)).content).partial_success
    assert (answer.rejected_spans, answer.error_message) == (2, "a trace id must be 16 bytes, not all zero")
    assert server.report(session_id)["spans"] == 2


@pytest.mark.parametrize(
    ("body", "media_type", "encoding", "status", "cause"),
    [
        (b"\xff\xff\xff", "application/x-protobuf", "", 400, "not an OTLP trace request"),
        (b'{"resourceSpans": [', "application/json", "", 400, "not valid JSON"),
        (b'{"spans": []}', "application/json", "", 400, "no resourceSpans"),
        (b"[" * 50_000, "application/json", "", 400, "nested too deeply"),
        (b"plain", "application/json", "gzip", 400, "compression is damaged"),
        (gzip.compress(bytes(65 << 20), 1), "application/x-protobuf", "gzip", 413, "64 MiB"),
        (b"{}", "application/json", "br", 415, "Content-Encoding must be"),
        (b"{}", "text/plain", "", 415, "Content-Type must be"),
    ],
    ids=range(8),
)
def test_a_bad_body_is_refused_with_its_cause_in_its_own_encoding(
    server, body, media_type, encoding, status, cause
):
    response = server.export(body, media_type, **{"Content-Encoding": encoding})
    assert response.status_code == status
    in_protobuf = media_type == "application/x-protobuf"
    assert cause in (
        Status.FromString(response.content).message if in_protobuf else response.json()["message"]
    )


def test_a_bad_body_is_refused_over_grpc(channel):
    with pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")(b"\xff\xff")
    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert "not an OTLP trace request" in refusal.value.details()


def test_logs_and_metrics_are_told_that_they_are_not_kept(server, channel):
    over_http = server.export(LOGS.SerializeToString(), path="/v1/logs").content
    for answer in (
        logs.ExportLogsServiceResponse.FromString(over_http),
        LogsServiceStub(channel).Export(LOGS),
    ):
        assert answer.partial_success.rejected_log_records == 2
        assert "logs are not kept" in answer.partial_success.error_message
    assert MetricsServiceStub(channel).Export(METRICS).partial_success.rejected_data_points == 3
    in_json = server.export(b'{"resourceMetrics": []}', "application/json", "/v1/metrics").json()
    assert "metrics are not kept" in in_json["partialSuccess"]["errorMessage"]
