"""How long from an order at one node of a cluster until an agent at another has stopped?

    python benchmarks/cluster_kill_latency.py [--kills 100]

It runs the cluster of the tests on this machine, with no spans coming in: three NATS nodes and two Loopstop
nodes, on loopback. Each of those has one agent with the whole library. The clock starts before the operator
connects to the first node, and stops when an agent's code catches `AgentKilled`.
"""

import argparse
import importlib
import random
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection
from pathlib import Path

import fleet
import orjson
from serving import Table, call, heard, milliseconds, prepare, running

sys.path.append(str(Path(__file__).parent.parent))
machines = importlib.import_module("tests.cluster.machines")

_LONGEST_PAUSE_SECONDS = 0.15


def kill_and_release(port: int, agents: list[Connection]) -> list[float]:
    for agent in agents:
        agent.send("work")
    for agent in agents:
        heard(agent)
    time.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))
    started = time.monotonic()
    answer = call(port, "POST", "/api/v1/kills", {"match": {"all": True}, "reason": "a benchmark"})
    seconds = [heard(agent) - started for agent in agents]
    call(port, "DELETE", f"/api/v1/kills/{orjson.loads(answer)['id']}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    options = parser.parse_args()
    prepare()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        nodes = stack.enter_context(closing(machines.Cluster(folder))).nodes
        agents = [stack.enter_context(running(fleet.real_agent, node.url)) for node in nodes]
        # The first is not timed, as the agents are still connecting.
        _, *times = [kill_and_release(nodes[0].port, agents) for _ in range(options.kills + 1)]
    table = Table("ms until an agent has stopped")
    for name, seconds in zip(("at the same node", "at another node"), zip(*times, strict=True), strict=True):
        table.add(name, {f"p{rank}": milliseconds(list(seconds), rank) for rank in (50, 99)})


if __name__ == "__main__":
    main()
