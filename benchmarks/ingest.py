"""How many spans does one server take in, and at what cost?

    python benchmarks/ingest.py [--seconds 20] [--only full|fleet] [TRACES...]

Each row gets a fresh `loopstop serve` with the default policy and the embedded ClickHouse, and a span counts
once its export is answered, so once it is stored. The spans are 1 KB each, model and tool calls by turns, in
healthy sessions of 64. `stamped` ones are as Loopstop's library sends them; the others are plain GenAI spans.
The senders share the server's cores, at a lower priority. Cores and memory include ClickHouse.

`bare loop` has no HTTP and no engine: one thread decodes the same requests and inserts them into the same
table, 8,192 spans at a time. Given files or folders of traces, it sends their spans once instead.
"""

import argparse
import asyncio
import itertools
import os
import resource
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import workload
from senders import Load, export, send
from serving import Meter, Table, heard, milliseconds, prepare, running, server

from loopstop_detection.step import Step
from loopstop_processor.otlp.batch import from_protobuf
from loopstop_processor.store.database import Database
from loopstop_processor.store.rows import COLUMNS, Rows

BATCH = 512
SENDERS = 8
_WARM_UP_SECONDS = 4
_BARE_BATCHES = 16
_FULL = {"8 x 512": Load(SENDERS, BATCH), "8 x 512, stamped": Load(SENDERS, BATCH, stamped=True)}
_FLEET = {
    "1,000 x 2 a second": Load(1000, 2, seconds=1, stamped=True),
    "50 x 2 a second": Load(50, 2, seconds=1, stamped=True),
}


def measure(load: Load, seconds: float) -> dict[str, float]:
    with server() as port, running(send, port, load) as senders:
        heard(senders)
        time.sleep(_WARM_UP_SECONDS)
        _answer_times(senders)
        meter = Meter(port)
        time.sleep(seconds)
        row = _row(meter, meter.stored_a_second() * load.spans, _answer_times(senders))
        if row["findings"]:
            raise AssertionError("the work was meant to be healthy")
        return row


def measure_recorded(paths: list[Path]) -> tuple[str, dict[str, float]]:
    requests = list(workload.recorded(paths, BATCH))
    spans, size = sum(spans for _, spans in requests), sum(len(body) for body, _ in requests)
    if not spans:
        raise SystemExit("There are no spans in those files.")
    bodies, times = (body for body, _ in requests), list[float]()

    async def all_senders(port: int) -> None:
        await asyncio.gather(*(export(port, bodies, 0, times) for _ in range(SENDERS)))

    with server() as port:
        meter, started = Meter(port), time.monotonic()
        asyncio.run(all_senders(port))
        row = _row(meter, spans / (time.monotonic() - started), times)
    return f"{spans:,} of {size / spans / 1024:.1f} KB", row


def _row(meter: Meter, spans_a_second: float, times: list[float]) -> dict[str, float]:
    cores = meter.cores()
    return {
        "spans/s": spans_a_second,
        "cores": cores,
        "CPU µs/span": 1e6 * cores / spans_a_second,
        "p50 ms": milliseconds(times, 50),
        "p99 ms": milliseconds(times, 99),
        "503s": meter.exports("unavailable"),
        "findings": sum(n for name, n in meter.now().items() if name.startswith("loopstop_findings_total")),
        "MB": meter.megabytes(),
    }


def _answer_times(senders: Connection) -> list[float]:
    senders.send("report")
    return list(senders.recv())


def _bare_loop(seconds: float, pipe: Connection) -> None:
    bodies, spans = workload.endless(workload.healthy(BATCH, 128, stamped=False)), 0
    with tempfile.TemporaryDirectory() as data:
        client, _ = Database(Path(data)).open()
        context, unread = client.create_insert_context("spans", COLUMNS["spans"]), Step("", "", "", 0, 0)
        started, used = time.monotonic(), _cpu_seconds()
        while time.monotonic() < started + seconds:
            rows = Rows()
            for body in itertools.islice(bodies, _BARE_BATCHES):
                for received in from_protobuf(body).spans:
                    rows.add_span(received.span.trace_id, received, unread)
            client.insert(data=rows.spans, context=context)
            spans += len(rows.spans)
        taken, used = time.monotonic() - started, _cpu_seconds() - used
    pipe.send({"spans/s": spans / taken, "cores": used / taken, "CPU µs/span": 1e6 * used / spans})


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description="Spans a second that one server stores, and their cost.")
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--only", choices=("full", "fleet"))
    options = parser.parse_args()
    prepare()
    table = Table(f"senders, on {os.cpu_count()} cores")
    if options.traces:
        table.add(*measure_recorded(options.traces))
        return
    for name, load in {"full": _FULL, "fleet": _FLEET, None: _FLEET | _FULL}[options.only].items():
        table.add(name, measure(load, options.seconds))
    if options.only != "fleet":
        with running(_bare_loop, options.seconds) as loop:
            table.add("bare loop", loop.recv())


if __name__ == "__main__":
    main()
