"""Past each limit comes a refusal that names it, from a server whose memory is capped."""

import gzip
import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests import oversized
from tests.oversized import MIB, memory_cap
from tests.processes import Server, eventually
from tests.traces import Agent, protobuf, put

pytestmark = [
    pytest.mark.limits,
    pytest.mark.skipif(sys.platform != "linux", reason="reads another process's memory from /proc"),
]

EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
PROTOBUF = oversized.PROTOBUF | oversized.ONLY_IN_A_REQUEST
GZIP = {"Content-Encoding": "gzip"}


@pytest.fixture(scope="module")
def _own_server(tmp_path_factory):
    running = Server(tmp_path_factory.mktemp("capped")).start()
    running.send(Agent("first").loop(1).spans)
    yield running
    assert running.stop() == 0


@pytest.fixture
def capped(_own_server, session_id):
    """A server that is killed if it grows by 1 GiB, and that must still take spans afterwards."""
    with memory_cap(_own_server.process, 1024 * MIB):
        yield _own_server
    _own_server.send(Agent(session_id).loop(1).spans)


@pytest.fixture
def call(capped):
    with grpc.insecure_channel(f"127.0.0.1:{capped.grpc_port}") as channel:
        yield channel.unary_unary(EXPORT)


@pytest.mark.parametrize("shape", PROTOBUF)
def test_protobuf_that_would_fill_the_memory_is_refused(capped, shape):
    make, cause = PROTOBUF[shape]
    response = capped.export(gzip.compress(make(), 1), **GZIP)
    assert response.status_code == 413
    assert cause in Status.FromString(response.content).message


@pytest.mark.parametrize("shape", oversized.JSON)
def test_json_that_would_fill_the_memory_is_refused(capped, shape):
    make, cause = oversized.JSON[shape]
    response = capped.export(gzip.compress(make(), 1), "application/json", **GZIP)
    assert response.status_code == (400 if "nested" in cause else 413)
    assert cause in response.json()["message"]


@pytest.mark.parametrize("shape", ["millions of empty spans", "one span too many"])
def test_grpc_and_imports_have_the_same_limits(capped, call, shape):
    make, cause = PROTOBUF[shape]
    with pytest.raises(grpc.RpcError) as refusal:
        call(make())
    assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert cause in refusal.value.details()
    response = capped.export(make(), path="/api/v1/imports")
    assert response.status_code == 413
    assert cause in response.json()["detail"]


def test_a_refused_body_is_not_kept(capped, call):
    body = b"\xff" * 60 * MIB
    for _ in range(20):
        with pytest.raises(grpc.RpcError):
            call(body)
        for path in ("/v1/traces", "/api/v1/imports"):
            assert capped.export(body, path=path).status_code == 400


def test_a_gzip_bomb_is_refused(capped):
    response = capped.export(oversized.zeros_in_gzip(16_384), **GZIP)
    assert response.status_code == 413
    assert "inflates to more than the limit of 64 MiB" in Status.FromString(response.content).message


def test_a_gzip_bomb_is_refused_over_grpc(call):
    with pytest.raises(grpc.RpcError) as refusal:
        call(bytes(1200 * MIB), compression=grpc.Compression.Gzip)
    assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("signal", ["logs", "metrics"])
def test_what_is_not_kept_is_not_inflated_or_parsed_either(capped, signal):
    for body, headers in ((oversized.zeros_in_gzip(16_384), GZIP), (b"\x0a\0" * 30_000_000, {})):
        response = capped.export(body, path=f"/v1/{signal}", **headers)
        assert (response.status_code, f"{signal} are not kept".encode() in response.content) == (200, True)


def test_too_large_an_attribute_costs_its_own_span(capped):
    spans = Agent("large attribute").loop(2).spans
    put(spans[1], {"image": "x" * (32 * MIB + 1)})
    put(spans[2], {"image": "x" * (27 * MIB)})
    answer = ExportTraceServiceResponse.FromString(capped.export(protobuf(spans)).content).partial_success
    assert (answer.rejected_spans, answer.error_message) == (1, "an attribute must be no larger than 32 MiB")
    assert capped.report("large attribute")["spans"] == 3


def test_json_of_millions_of_values_in_an_attribute_is_taken_as_text(capped):
    agent = Agent("dense").prompt("Go.")
    agent.reply(**{"gen_ai.input.messages": "[" + "{}," * 10_000_000 + "{}]"})
    agent.step("read", {}, "[" + "[]," * 10_000_000 + "[]]")
    capped.send(agent.spans)
    assert capped.report("dense")["tool_calls"] == 1


def begin_upload(server, size):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    head = "POST /v1/traces HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/x-protobuf\r\n"
    connection.sendall(f"{head}Content-Length: {size}\r\n\r\n".encode())
    return connection


def test_a_body_that_is_announced_as_too_large_is_not_waited_for(capped):
    with begin_upload(capped, 65 * MIB) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_uploads_that_stall_take_bounded_memory_and_leave_room_for_others(capped):
    most = bytes(60 * MIB)
    with ExitStack() as stack:
        uploads = [stack.enter_context(begin_upload(capped, 64 * MIB)) for _ in range(30)]
        for connection in uploads:
            connection.sendall(most)
        assert uploads[-1].recv(12) == b"HTTP/1.1 503"
        ordinary = Agent("beside stalled uploads").step("read", {}, "x" * MIB)
        capped.send(ordinary.spans)
    large = protobuf(Agent("after stalled uploads").step("read", {}, "x" * 20 * MIB).spans)
    eventually(lambda: capped.export(large).status_code == 200)


def test_many_large_calls_at_once_take_bounded_memory_over_grpc(capped):
    def code(_):
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"127.0.0.1:{capped.grpc_port}", options) as channel:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(EXPORT)(body)
            return refusal.value.code()

    body = b"\xff" * 60 * MIB
    with ThreadPoolExecutor(30) as threads:
        codes = set(threads.map(code, range(30)))
    assert codes <= {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNAVAILABLE}


FILES = oversized.PROTOBUF | {f"{shape} in JSON": one for shape, one in oversized.JSON.items()}
FILES["a gzip bomb"] = (
    lambda: oversized.zeros_in_gzip(16_384),
    "inflates to more than the limit of 2,048 MiB",
)


@pytest.mark.parametrize("shape", FILES)
def test_analyze_refuses_such_a_file_and_reads_the_next(spawn, tmp_path, shape):
    make, cause = FILES[shape]
    (tmp_path / "huge").write_bytes(make())
    (tmp_path / "sound").write_bytes(protobuf(Agent("sound").loop(1).spans))
    process = spawn("analyze", "--format", "jsonl", tmp_path / "huge", tmp_path / "sound")
    with memory_cap(process, 512 * MIB):
        reports, complaints = process.communicate(timeout=120)
    assert json.loads(reports)["session_id"] == "sound"
    assert re.fullmatch(f"loopstop: cannot read .*huge: .*{cause}.*\n", complaints)
