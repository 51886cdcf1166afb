"""Spans stored for each second of CPU, by Loopstop and by arize-phoenix, in one run.

    make bench-phoenix    # or: python benchmarks/against_phoenix.py PYTHON_THAT_HAS_PHOENIX

Each is a fresh server on its default store, and is sent the plain GenAI spans of `ingest.py` in batches of
512 over OTLP/HTTP. The CPU is that of the whole process, from a warm start until the last span is stored.
Phoenix answers before it stores, so its table is counted. It is sent fewer spans, which favours it.
"""

import argparse
import asyncio
import itertools
import os
import socket
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import workload
from ingest import BATCH, SENDERS, measure
from senders import Load, export
from serving import PATIENCE_SECONDS, Table, call, prepare

_BATCHES = 8
_SETTLING_SECONDS = 5
# Its gRPC server would listen on every interface, whatever the host is set to.
_PHOENIX = """
import sys
from phoenix.server.grpc_server import GrpcServer
async def nothing(self): pass
GrpcServer.__aenter__ = nothing
from phoenix.server.main import main
sys.argv[1:] = ["serve"]
main()
"""


def phoenix(python: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as data:
        settings = {"HOST": "127.0.0.1", "PORT": str(port), "WORKING_DIR": data}
        settings |= {"TELEMETRY_ENABLED": "false", "ALLOW_EXTERNAL_RESOURCES": "false"}
        environment = os.environ | {f"PHOENIX_{name}": value for name, value in settings.items()}
        with subprocess.Popen(
            [python, "-c", _PHOENIX], env=environment, stdout=subprocess.DEVNULL
        ) as process:
            try:
                _await_start(port, process)
                # No body is used twice, since Phoenix knows a span by its id alone.
                sessions = (_BATCHES + 1) * BATCH // workload.SESSION_STEPS
                bodies = iter(workload.healthy(BATCH, sessions, stamped=False))
                store = Path(data, "phoenix.db")
                asyncio.run(export(port, itertools.islice(bodies, 1), 0, []))
                _await_spans(store, BATCH)
                time.sleep(_SETTLING_SECONDS)
                before = _cpu_seconds(process.pid)
                asyncio.run(export(port, itertools.islice(bodies, _BATCHES), 0, []))
                _await_spans(store, (_BATCHES + 1) * BATCH)
                return _BATCHES * BATCH / (_cpu_seconds(process.pid) - before)
            finally:
                process.kill()


def _await_start(port: int, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with suppress(OSError):
            call(port, "GET", "/healthz")
            return
        time.sleep(0.5)
    raise SystemExit("Phoenix did not start.")


def _await_spans(store: Path, wanted: int) -> None:
    deadline = time.monotonic() + 2 * PATIENCE_SECONDS
    with closing(sqlite3.connect(store)) as database:
        while database.execute("SELECT count(*) FROM spans").fetchone()[0] < wanted:
            if time.monotonic() > deadline:
                raise TimeoutError("Phoenix did not store every span")
            time.sleep(0.2)


def _cpu_seconds(process: int) -> float:
    user, system = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description="Spans stored per CPU-second, against arize-phoenix.")
    parser.add_argument("python", help="a Python that has arize-phoenix")
    python = parser.parse_args().python
    prepare()
    table, theirs = Table("server"), phoenix(python)
    table.add("arize-phoenix", {"spans per CPU-second": theirs, "times": 1})
    ours = 1e6 / measure(Load(SENDERS, BATCH), seconds=20)["CPU µs/span"]
    table.add("Loopstop", {"spans per CPU-second": ours, "times": ours / theirs})


if __name__ == "__main__":
    main()
