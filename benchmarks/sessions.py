"""How much memory do live sessions take, do idle ones leave it, and how soon does one come back?

    python benchmarks/sessions.py [--sessions 100000] [--steps 4]

A real server is sent stamped spans of 1 KB, in batches of 512, until it holds that many sessions. Memory is
the resident size of its whole process, with the embedded ClickHouse. A signal then cuts the 30 idle minutes
to nothing for a moment, which is the one way in which this server differs from `loopstop serve`. As many new
sessions follow, to show whether the memory of the first is used again.

A session's way back is timed after a `kill -9`, from the start of the export with its next span until the
server counts it as rebuilt. `all` sends one span for each of 1,000 sessions at once, as a fleet would.
"""

import argparse
import itertools
import os
import signal
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import serving
import workload

_BATCH = 512
_LENGTHS = (10, 100, 1000, 10_000)
_TIMES = 5
_FLEET, _FLEET_STEPS = 1000, 20
_LIVE = "loopstop_live_sessions"
_REBUILT = 'loopstop_recalls_total{outcome="rebuilt"}'
_IMPATIENT = """
import os, pathlib, signal, sys
from loopstop_cli.main import main
from loopstop_processor import live
def switch(*_, usual=live.IDLE_SECONDS):
    live.IDLE_SECONDS = usual - live.IDLE_SECONDS
signal.signal(signal.SIGUSR1, switch)
pathlib.Path(sys.argv[sys.argv.index("--data") + 1], "pid").write_text(str(os.getpid()))
main()
"""


def export(port: int, body: bytes) -> None:
    with closing(HTTPConnection("127.0.0.1", port, timeout=serving.PATIENCE_SECONDS)) as connection:
        for _ in range(serving.PATIENCE_SECONDS):
            connection.request("POST", "/v1/traces", body, {"Content-Type": "application/x-protobuf"})
            response = connection.getresponse()
            response.read()
            if response.status != 503:
                break
            time.sleep(1)
    if response.status != 200:
        raise ConnectionError(f"an export was answered with {response.status}")


def export_all(port: int, bodies: Iterable[bytes]) -> None:
    """Two at a time, so that one is judged while the other is stored."""
    bodies = iter(bodies)
    with ThreadPoolExecutor(2) as threads:
        while some := list(itertools.islice(bodies, 16)):
            list(threads.map(export, itertools.repeat(port), some))


def wait_until(meter: serving.Meter, name: str, value: float) -> None:
    began = time.monotonic()
    while (now := meter.now()[name]) != value:
        if time.monotonic() > began + serving.PATIENCE_SECONDS:
            raise TimeoutError(f"{name} is {now:g}, and not {value:g}")
        # The server answers this ahead of its other work, so it is asked less often as time goes on.
        time.sleep(max(0.005, (time.monotonic() - began) / 20))


def hold(sessions: int, steps: int) -> None:
    together = min(sessions, 2000)
    bodies = workload.healthy(_BATCH, together, stamped=True, length=steps)
    rounds, table = -(-sessions // together), serving.Table(f"Sessions of {steps} steps")
    with (
        tempfile.TemporaryDirectory() as data,
        serving.server(data=data, entry=("-c", _IMPATIENT)) as port,
    ):
        meter, pid = serving.Meter(port), int(Path(data, "pid").read_text())

        def show(name: str, began: float) -> None:
            row = {"live": meter.now()[_LIVE], "MB": meter.megabytes(), "seconds": time.monotonic() - began}
            table.add(name, row)

        def fill(name: str) -> None:
            began = time.monotonic()
            export_all(port, itertools.islice(workload.endless(bodies), rounds * len(bodies)))
            show(name, began)

        show("at start", time.monotonic())
        fill("filled")
        began = time.monotonic()
        os.kill(pid, signal.SIGUSR1)
        wait_until(meter, _LIVE, 0)
        os.kill(pid, signal.SIGUSR1)
        show("all fell idle", began)
        fill("filled with others")


def _halves(sessions: int, steps: int) -> tuple[list[bytes], bytes]:
    """New sessions: all but their last steps, and those."""
    bodies = workload.healthy(sessions, sessions, stamped=True, length=steps + 1)
    *past, last = itertools.islice(workload.endless(bodies), len(bodies))
    # Requests that are put end to end make one request.
    per_request = max(1, _BATCH // sessions)
    return [b"".join(past[at : at + per_request]) for at in range(0, len(past), per_request)], last


def come_back(longest: int) -> None:
    cases = {
        f"one of {steps:,} steps": (1, [_halves(1, steps) for _ in range(_TIMES if steps < 10_000 else 1)])
        for steps in _LENGTHS
        if steps <= longest
    }
    cases[f"all {_FLEET:,}, of {_FLEET_STEPS} steps"] = (_FLEET, [_halves(_FLEET, _FLEET_STEPS)])
    table = serving.Table("The way back")
    with tempfile.TemporaryDirectory() as data:
        with serving.server(data=data) as port:
            export_all(port, (body for _, tries in cases.values() for past, _ in tries for body in past))
        with serving.server(data=data) as port:
            meter = serving.Meter(port)
            for name, (sessions, tries) in cases.items():
                seconds = []
                for _, last in tries:
                    time.sleep(0.5)
                    wanted, began = meter.now()[_REBUILT] + sessions, time.monotonic()
                    with ThreadPoolExecutor(1) as thread:
                        answer = thread.submit(export, port, last)
                        wait_until(meter, _REBUILT, wanted)
                        seconds.append(time.monotonic() - began)
                        answer.result()
                table.add(name, {"times": len(seconds), "median ms": serving.milliseconds(seconds, 50)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sessions", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=4, help="in each live session")
    parser.add_argument("--longest", type=int, default=10_000, help="steps in the longest that comes back")
    options = parser.parse_args()
    serving.prepare()
    hold(options.sessions, options.steps)
    come_back(options.longest)


if __name__ == "__main__":
    main()
