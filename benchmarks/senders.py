"""The load of `kill_latency.py`: senders that each export again as soon as they are answered."""

import asyncio
import os
import random
import secrets
from dataclasses import dataclass

from engine import spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2

from loopstop_detection.span import Span

_SESSION_STEPS = 64
# Stands for the start of each trace id, so that a batch is made new without encoding it again.
_MARK = b"\xfe\xed" * 6
# As the library's exporter waits after a refusal.
_FIRST_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 5.0


@dataclass(frozen=True)
class Load:
    senders: int
    spans: int

    def __str__(self) -> str:
        return f"{self.senders:,} x {self.spans:,} spans" if self.senders else "idle"


def send(port: int, load: Load) -> None:
    async def all_senders() -> None:
        await asyncio.gather(*(_sender(port, batches) for _ in range(load.senders)))

    # Real senders use other machines' cores. These must not take the server's or the agents'.
    os.nice(10)
    batches = _batches(load.spans)
    asyncio.run(all_senders())


def _batches(size: int) -> list[bytes]:
    """Whole sessions of healthy work, which take many small batches or share a large one."""
    steps = list(spans(_SESSION_STEPS, lambda number: number + 1))
    requests = []
    for number in range(max(size, _SESSION_STEPS)):
        if number % size == 0:
            requests.append(ExportTraceServiceRequest())
            scoped = requests[-1].resource_spans.add().scope_spans.add()
        session, place = divmod(number, _SESSION_STEPS)
        scoped.spans.append(as_protobuf(steps[place], _MARK + session.to_bytes(4), place))
    return [request.SerializeToString() for request in requests]


def as_protobuf(step: Span, trace_id: bytes, place: int) -> trace_pb2.Span:
    span = trace_pb2.Span(
        trace_id=trace_id,
        span_id=(place + 1).to_bytes(8),
        start_time_unix_nano=step.start_ns,
        end_time_unix_nano=step.end_ns,
    )
    for key, value in step.attributes.items():
        kind = "int_value" if isinstance(value, int) else "string_value"
        setattr(span.attributes.add(key=key).value, kind, value)
    return span


async def _sender(port: int, batches: list[bytes]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/traces HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/x-protobuf\r\n"

    async def is_stored(body: bytes) -> bool:
        writer.write(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
        answer = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(answer.partition(b"content-length: ")[2].split()[0]))
        if (status := int(answer.split()[1])) not in (200, 503):
            raise ConnectionError(f"an export was answered with {status}")
        return status == 200

    while True:
        fresh = secrets.token_bytes(len(_MARK))
        for batch in batches:
            body, pause = batch.replace(_MARK, fresh), _FIRST_RETRY_SECONDS
            while not await is_stored(body):
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
