"""What the benchmarks of a real server share: starting it, asking it, and printing figures."""

import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from multiprocessing.connection import Connection

import orjson

from loopstop_api.tuning import raise_open_files_limit

PATIENCE_SECONDS = 120


def prepare() -> None:
    """Settings meant for a real fleet must not reach these processes."""
    for name in [name for name in os.environ if name.startswith(("LOOPSTOP_", "OTEL_"))]:
        del os.environ[name]
    raise_open_files_limit()


@contextmanager
def server(*options: str, data: str = "", entry: Sequence[str] = ("-m", "loopstop_cli")) -> Iterator[int]:
    """The port of a fresh `loopstop serve`, on a temporary folder unless it is given one."""
    with tempfile.TemporaryDirectory() as temporary, tempfile.TemporaryFile("w+") as log:
        data = data or temporary
        command = [*entry, "serve", "--port", "0", "--grpc-port", "0", "--data", data, *options]
        with subprocess.Popen(
            [sys.executable, *command], stdout=subprocess.PIPE, stderr=log, text=True
        ) as process:
            try:
                assert process.stdout
                yield int(process.stdout.readline().partition("127.0.0.1:")[2].split()[0])
            except Exception:
                log.seek(0)
                print(log.read()[-4000:], file=sys.stderr)
                raise
            finally:
                process.kill()


@contextmanager
def running(target: Callable[..., None], *arguments: object) -> Iterator[Connection]:
    """Runs `target` in a process, with the other end of this pipe as its last argument."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=target, args=(*arguments, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def heard(pipe: Connection) -> float:
    if not pipe.poll(PATIENCE_SECONDS):
        raise TimeoutError("a process of the benchmark never reported back")
    return float(pipe.recv())


def call(port: int, method: str, path: str, body: object = None) -> bytes:
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)) as connection:
        content = None if body is None else orjson.dumps(body)
        connection.request(method, path, content, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"{method} {path} was answered with {response.status}")
        return response.read()


class Meter:
    """What the server has done since this was made, by its own metrics."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._before, self._started = self.now(), time.monotonic()

    def now(self) -> dict[str, float]:
        lines = call(self._port, "GET", "/metrics").decode().splitlines()
        return {line.rsplit(" ", 1)[0]: float(line.split()[-1]) for line in lines if line[0] != "#"}

    def grown(self, name: str) -> float:
        return self.now()[name] - self._before[name]

    def exports(self, outcome: str) -> float:
        return self.grown(f'loopstop_exports_total{{outcome="{outcome}"}}')

    def stored_a_second(self) -> float:
        """Exports."""
        return self.exports("stored") / (time.monotonic() - self._started)

    def spans_a_second(self) -> float:
        """Received."""
        return self.grown("loopstop_spans_total") / (time.monotonic() - self._started)

    def cores(self) -> float:
        """Those of the whole process, with the embedded ClickHouse."""
        return self.grown("process_cpu_seconds_total") / (time.monotonic() - self._started)

    def megabytes(self) -> float:
        return self.now()["process_resident_memory_bytes"] / 1e6


def milliseconds(seconds: list[float], percentile: int) -> float:
    """By the nearest rank, so it is a time that was measured."""
    return 1000 * sorted(seconds)[math.ceil(len(seconds) * percentile / 100) - 1]


class Table:
    """Prints each row when it is known, since a row can take minutes."""

    def __init__(self, heading: str) -> None:
        self._heading: str | None = heading

    def add(self, name: str, row: Mapping[str, float]) -> None:
        if self._heading is not None:
            print(f"\n{self._heading:30}" + "".join(f"  {heading:>7}" for heading in row))
            self._heading = None
        cells = (
            f"  {value:{max(len(heading), 7)},.{2 if 0 < value < 10 and value % 1 else 0}f}"
            for heading, value in row.items()
        )
        print(f"{name:30}" + "".join(cells), flush=True)
