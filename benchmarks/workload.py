"""Export requests for the benchmarks: made-up healthy work, or the spans of trace files."""

import itertools
import json
import random
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from loopstop_detection import stamps
from loopstop_detection.span import Span
from loopstop_processor.errors import BadTrace
from loopstop_processor.otlp.files import read_file

SESSION_STEPS = 64
SPAN_BYTES = 1024
# Stands for the start of each trace id and session id, so that a request is made new without encoding it.
_MARK = b"~~fresh~id~~"
_CHANCE = random.Random(1)
_WORDS = ["".join(_CHANCE.choices("etaoinshrdlu", k=_CHANCE.randint(2, 9))) for _ in range(5000)]
_WORDS += [str(number) for number in range(200)]


def healthy(size: int, sessions: int, stamped: bool, length: int = SESSION_STEPS) -> list[bytes]:
    """Requests of `size` spans. The sessions take turns, so that a large request has steps of many."""
    steps = zip(*(_session(number, stamped, length) for number in range(sessions)), strict=True)
    spans, bodies = itertools.chain.from_iterable(steps), []
    while some := list(itertools.islice(spans, size)):
        request = ExportTraceServiceRequest()
        group = request.resource_spans.add()
        group.resource.attributes.extend(_pairs({"service.name": "research", "service.version": "1.4.2"}))
        group.scope_spans.add().spans.extend(some)
        bodies.append(request.SerializeToString())
    return bodies


def endless(bodies: list[bytes]) -> Iterator[bytes]:
    """The same work again and again, each time as new sessions."""
    while True:
        fresh = secrets.token_hex(len(_MARK) // 2).encode()
        yield from (body.replace(_MARK, fresh) for body in bodies)


def recorded(paths: Iterable[Path], size: int) -> Iterator[tuple[bytes, int]]:
    """The spans of these files and folders as requests, each with its number of spans."""
    files = (file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path]))
    spans = (span for file in files for span in _spans_in(file))
    while some := list(itertools.islice(spans, size)):
        request = ExportTraceServiceRequest()
        for envelope, together in itertools.groupby(some, lambda span: span[0]):
            group = request.resource_spans.add()
            group.MergeFromString(envelope)
            group.scope_spans[0].spans.extend(span for _, span in together)
        yield request.SerializeToString(), len(some)


def as_protobuf(step: Span, trace_id: bytes, place: int) -> trace_pb2.Span:
    return trace_pb2.Span(
        trace_id=trace_id,
        span_id=(place + 1).to_bytes(8),
        start_time_unix_nano=step.start_ns,
        end_time_unix_nano=step.end_ns,
        attributes=_pairs(step.attributes),
    )


def _spans_in(file: Path) -> list[tuple[bytes, trace_pb2.Span]]:
    try:
        return [(one.envelope, one.original) for one in read_file(file, lambda _: None).spans]
    except BadTrace:
        return []


def _session(number: int, stamped: bool, length: int) -> Iterator[trace_pb2.Span]:
    """A model call asks for a search, which brings text that was not seen before, and so on."""
    chance, name = random.Random(number), f"{_MARK.decode()}-{number}"
    began_ns = time.time_ns() - length * 10**9
    for place in range(length):
        if place % 2 == 0:
            call_id, arguments = f"call_{place}", {"query": " ".join(chance.choices(_WORDS, k=4))}
        attributes: dict[str, object] = {stamps.SESSION: name, stamps.AGENT: "researcher"}
        if stamped:
            attributes |= {stamps.RUN: name, stamps.BRANCH: name, stamps.STREAM: name}
            attributes |= {stamps.AGENT_PATH: ["researcher"], stamps.SEQUENCE: place + 1}
        span = trace_pb2.Span(
            trace_id=_MARK + number.to_bytes(4),
            span_id=chance.randbytes(8),
            name="execute_tool search" if place % 2 else "chat gpt-4o-mini",
            start_time_unix_nano=began_ns + place * 10**9,
            end_time_unix_nano=began_ns + (place + 1) * 10**9,
        )
        content = _tool if place % 2 else _model
        span.attributes.extend(_pairs(attributes | content(call_id, arguments, "")))
        text = " ".join(chance.choices(_WORDS, k=SPAN_BYTES // 4))[: SPAN_BYTES - span.ByteSize()]
        del span.attributes[:]
        span.attributes.extend(_pairs(attributes | content(call_id, arguments, text)))
        yield span


def _model(call_id: str, arguments: object, text: str) -> dict[str, object]:
    call = {"type": "tool_call", "id": call_id, "name": "search", "arguments": arguments}
    reply = {"role": "assistant", "parts": [{"type": "text", "content": text}, call]}
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.usage.input_tokens": 2000,
        "gen_ai.usage.output_tokens": 100,
        "gen_ai.output.messages": json.dumps([reply]),
    }


def _tool(call_id: str, arguments: object, text: str) -> dict[str, object]:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "search",
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.call.arguments": json.dumps(arguments),
        "gen_ai.tool.call.result": text,
    }


def _pairs(attributes: Mapping[str, object]) -> Iterator[KeyValue]:
    for key, value in attributes.items():
        pair = KeyValue(key=key)
        if isinstance(value, list):
            for item in value:
                pair.value.array_value.values.add(string_value=item)
        else:
            setattr(pair.value, "int_value" if isinstance(value, int) else "string_value", value)
        yield pair
