"""What does a span cost in each role of a cluster, and how long does it take to take over?

    python benchmarks/cluster.py [--seconds 15] [--takeovers 3]

It runs the cluster of the tests on this machine: three NATS nodes, two Loopstop nodes, and the embedded
ClickHouse behind HTTP. The spans are those of ingest.py. All are sent to the first node, so the second is a
worker alone, and the door is what the first spends beyond a worker's share. NATS is all three nodes together.
Figures are microseconds of CPU, beyond what is spent idle, until the queue is empty. Linux only.

A takeover lasts from the signal until loops in 64 sessions, sent right after it, have all been stopped.
"""

import argparse
import importlib
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from senders import Load, send
from serving import Meter, Table, heard, prepare, running

from loopstop_processor.cluster.partitions import STREAM

sys.path.append(str(Path(__file__).parent.parent))
machines, processes, traces = (
    importlib.import_module(f"tests.{name}") for name in ("cluster.machines", "processes", "traces")
)

_LOADS = {
    "4 x 512": Load(4, 512, seconds=0.5),
    "4 x 512, stamped": Load(4, 512, seconds=0.5, stamped=True),
    "500 x 2 a second": Load(500, 2, seconds=1, stamped=True),
}
_LOOPS = 64


def idle(cluster: Any, seconds: float) -> list[float]:
    """Each role's microseconds a second."""
    before = _microseconds(cluster)
    time.sleep(seconds)
    return [(now - was) / seconds for now, was in zip(_microseconds(cluster), before, strict=True)]


def costs(cluster: Any, load: Load, seconds: float, upkeep: list[float]) -> dict[str, float]:
    with running(send, cluster.nodes[0].port, load) as senders:
        heard(senders)
        meters = [Meter(node.port) for node in cluster.nodes]
        before, began = _microseconds(cluster), time.monotonic()
        time.sleep(seconds)
    cluster.await_stored()
    both, worker, nats, store = (
        now - was - idling * (time.monotonic() - began)
        for now, was, idling in zip(_microseconds(cluster), before, upkeep, strict=True)
    )
    at_first, at_second = (meter.grown("loopstop_spans_total") for meter in meters)
    spans, a_span = at_first + at_second, worker / at_second
    return {
        "spans/s": spans / seconds,
        "door": (both - a_span * at_first) / spans,
        "worker": a_span,
        "NATS": nats / spans,
        "ClickHouse": store / spans,
    }


def until_stopped(cluster: Any, fail: Callable[[], object]) -> float:
    node, name = cluster.nodes[0], os.urandom(4).hex()
    agents = [traces.Agent(f"{name}-{n}").prompt("Go.").loop(5) for n in range(_LOOPS)]
    spans = [traces.stamped(agent.spans, run=agent.session) for agent in agents]
    node.send([span for own in spans for span in own[:6]])
    cluster.await_stored()
    ends = traces.protobuf([span for own in spans for span in own[6:]])
    began = time.monotonic()
    fail()
    processes.eventually(lambda: node.export(ends).ok)
    processes.eventually(lambda: sum(name in one["match"]["session"] for one in node.get("/kills")) == _LOOPS)
    return time.monotonic() - began


def without_a_worker(cluster: Any, how: signal.Signals) -> float:
    worker = cluster.running()[-1]

    def fail() -> None:
        worker.process.send_signal(how)
        # Till then it would judge them itself.
        worker.process.communicate()

    seconds = until_stopped(cluster, fail)
    cluster.add_node()
    cluster.await_shares()
    return seconds


def without_the_leader(cluster: Any) -> float:
    leader = cluster.nats.leader(STREAM)
    seconds = until_stopped(cluster, lambda: cluster.nats.kill(leader))
    cluster.nats.start(leader)
    processes.eventually(lambda: all(peer.current for peer in cluster.nats.stream(STREAM).cluster.replicas))
    return seconds


def _microseconds(cluster: Any) -> list[float]:
    """Of each node, of NATS and of ClickHouse."""

    def ticks(process: Any) -> int:
        return sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    roles = [[node.process] for node in cluster.nodes]
    roles += [list(cluster.nats.processes.values()), [cluster.clickhouse.process]]
    return [sum(map(ticks, role)) * 1e6 / os.sysconf("SC_CLK_TCK") for role in roles]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--takeovers", type=int, default=3)
    options = parser.parse_args()
    prepare()
    with tempfile.TemporaryDirectory() as folder, closing(machines.Cluster(Path(folder))) as cluster:
        if options.seconds:
            _, node, nats, store = upkeep = idle(cluster, options.seconds)
            Table("% of a core").add(
                "idle", {"node": node / 1e4, "NATS": nats / 1e4, "ClickHouse": store / 1e4}
            )
            table = Table("microseconds of CPU a span")
            for name, load in _LOADS.items():
                table.add(name, costs(cluster, load, options.seconds, upkeep))
        failures: dict[str, Callable[[], float]] = {
            "nothing fails": lambda: until_stopped(cluster, lambda: None),
            "a worker is stopped": lambda: without_a_worker(cluster, signal.SIGTERM),
            "a worker is killed": lambda: without_a_worker(cluster, signal.SIGKILL),
            "NATS's leader is killed": lambda: without_the_leader(cluster),
        }
        table = Table("seconds until loops stop")
        for name, measure in failures.items() if options.takeovers else ():
            seconds = [measure() for _ in range(options.takeovers)]
            table.add(name, {"median": statistics.median(seconds), "longest": max(seconds)})


if __name__ == "__main__":
    main()
