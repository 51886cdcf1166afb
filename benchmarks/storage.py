"""Does a run whose spans resend the whole history take room for its new text, or for the square of it?

    python benchmarks/storage.py [--steps 200 2000] [--result-bytes 500]

Each step is one model span that holds every message so far, and adds a tool call and its result of made-up
words. The spans go through the server's writer into the embedded engine, ten to an insert, with no detection.
`disk` is every file of the tables once their parts are merged, and `lists` the part of it that is the column
of chunk ids. The last span is read back and compared.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from itertools import islice
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from serving import Table

from loopstop_detection.dialects import read_step
from loopstop_processor.otlp.batch import Received, from_protobuf
from loopstop_processor.store.clients import Clients
from loopstop_processor.store.database import Database
from loopstop_processor.store.reader import Reader, SessionNames
from loopstop_processor.store.rows import Rows
from loopstop_processor.store.writer import Writer

_SPANS_AN_INSERT = 10
_ON_DISK = "SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND table IN ('spans', 'chunks')"
_LISTS = """
    SELECT sum(column_bytes_on_disk) FROM system.parts_columns
    WHERE active AND table = 'spans' AND column = 'chunk_ids'
"""


def run(steps: int, result_bytes: int) -> Iterator[tuple[Span, str, int]]:
    """Each span without its history, that history, and the bytes of text that the step adds."""
    chance, began_ns = random.Random(1), time.time_ns()
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 9))) for _ in range(5000)]
    history = json.dumps({"role": "user", "parts": [{"type": "text", "content": "Research it."}]})
    for step in range(steps):
        call_id, result = f"call_{chance.randbytes(8).hex()}", " ".join(chance.choices(words, k=result_bytes))
        call = {"type": "tool_call", "id": call_id, "name": "fetch", "arguments": {"page": step}}
        answer = {"type": "tool_call_response", "id": call_id, "response": result[:result_bytes]}
        reply = json.dumps({"role": "assistant", "parts": [call]})
        span = Span(trace_id=chance.randbytes(16), span_id=chance.randbytes(8), name="chat")
        span.start_time_unix_nano, span.end_time_unix_nano = (began_ns + n * 10**9 for n in (step, step + 1))
        span.attributes.add(key="gen_ai.operation.name").value.string_value = "chat"
        span.attributes.add(key="gen_ai.output.messages").value.string_value = f"[{reply}]"
        new = f", {reply}, {json.dumps({'role': 'tool', 'parts': [answer]})}"
        yield span, f"[{history}]", len(new)
        history += new


def received(span: Span) -> Received:
    request = ExportTraceServiceRequest()
    request.resource_spans.add().scope_spans.add().spans.append(span)
    return from_protobuf(request.SerializeToString()).spans[0]


def measure(clients: Clients, steps: int, result_bytes: int) -> dict[str, float]:
    sent = new = 0
    spans = run(steps, result_bytes)
    with closing(Writer(clients)) as writer:
        while some := list(islice(spans, _SPANS_AN_INSERT)):
            rows, stored = Rows(), Future[object]()
            for span, history, added in some:
                # Before the history is in it, which no column is made from and takes long to read.
                step = read_step(received(span).span)
                span.attributes.add(key="gen_ai.input.messages").value.string_value = history
                rows.add_span("run", received(span), step)
                sent, new = sent + span.ByteSize(), new + added
            writer.write(rows, stored.set_result)
            if failure := stored.result():
                raise SystemExit(failure)
    client, reader = clients.for_writing(), Reader(clients)
    for table in ("spans", "chunks"):
        client.command(f"OPTIMIZE TABLE {table} FINAL")
    disk, lists = (reader.query(query, {})[0][0] for query in (_ON_DISK, _LISTS))
    client.command(
        f"ALTER TABLE spans DELETE WHERE span_id != '{span.span_id.hex()}' SETTINGS mutations_sync = 1"
    )
    if reader.spans(SessionNames("run", ["run"])).resource_spans[0].scope_spans[0].spans[0] != span:
        raise SystemExit("the last span did not come back as it was sent")
    kilobytes = {"sent KB": sent, "new KB": new, "disk KB": disk, "lists KB": lists}
    return {name: size / 1000 for name, size in kilobytes.items()} | {
        "disk/new": disk / new,
        "sent/disk": sent / disk,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--result-bytes", type=int, default=500)
    options, table = parser.parse_args(), Table("Storage of one run")
    for steps in options.steps:
        with tempfile.TemporaryDirectory() as folder, closing(Clients(Database(Path(folder)))) as clients:
            # A part that is small keeps all its columns in one file, where their sizes are not known.
            clients.for_writing().command("ALTER TABLE spans MODIFY SETTING min_bytes_for_wide_part = 0")
            table.add(f"{steps:,} steps", measure(clients, steps, options.result_bytes))


if __name__ == "__main__":
    main()
