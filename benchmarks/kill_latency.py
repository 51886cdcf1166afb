"""How long from `POST /api/v1/kills` until the last of 1,000 connected agents has stopped?

    python benchmarks/kill_latency.py [--kills 100] [--agents 1000] [--load idle|large|small|overload]

Each load gets a fresh `loopstop serve`. The clock starts before the operator connects, and stops when the
last agent has the order in force. Kills come in fives. The first finds the fleet at rest. Each release, and
each further kill, follows within 0.15 s, among the acknowledgements and reports that the last one set off.

Four agents are processes with the whole library, timed until their code catches `AgentKilled`. A thousand
Pythons do not fit on a small machine, so the others are stand-ins in one process. Each has three connections
of its own, puts the order in its own `StandingOrders`, finds that it is reached, and answers as the library
does. They share one parsing of the order, but otherwise take turns, on the cores that the server and the
senders use too, the last at a lower priority. All is on loopback, without TLS or tokens, and the fleet's
connections are already open.

A load's senders each export again as soon as they are answered. `least backlog` is the fewest bytes that were
seen waiting in the server: above zero, ingest never caught up.
"""

import argparse
import os
import random
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection

import fleet
import orjson
from senders import Load, send
from serving import PATIENCE_SECONDS, Meter, Table, call, heard, milliseconds, prepare, running, server

_LOADS = {"idle": Load(0, 0), "large": Load(8, 512), "small": Load(1000, 2), "overload": Load(400, 1024)}
_REAL_AGENTS = 4
_KILLS_IN_A_ROW = 5
_REST_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 0.15
_WARM_UP_SECONDS = 3
_ALONE_SECONDS = 6


def kill_and_release(port: int, stand_ins: Connection, real: list[Connection]) -> tuple[str, list[float]]:
    """The order, how long it took to reach all and to stop the real agents, and how long its release took."""
    for agent in real:
        agent.send("work")
    for agent in real:
        heard(agent)
    time.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))
    started = time.monotonic()
    answer = call(port, "POST", "/api/v1/kills", {"match": {"all": True}, "reason": "a benchmark"})
    stopped = max(map(heard, real)) - started
    killed = max(stopped, heard(stand_ins) - started)
    order = orjson.loads(answer)["id"]
    time.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))
    started = time.monotonic()
    call(port, "DELETE", f"/api/v1/kills/{order}")
    return order, [killed, stopped, heard(stand_ins) - started]


def await_confirmations(port: int, order: str, agents: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        record = orjson.loads(call(port, "GET", f"/api/v1/kills/{order}"))
        if len({one["process"] for one in record["acknowledgements"] if one["state"] == "stopped"}) == agents:
            return
        time.sleep(0.25)
    raise TimeoutError("the server has not recorded every agent's stop")


def measure(load: Load, agents: int, kills: int) -> dict[str, float]:
    with ExitStack() as stack:
        port = stack.enter_context(server())
        url = f"http://127.0.0.1:{port}"
        real = [stack.enter_context(running(fleet.real_agent, url)) for _ in range(_REAL_AGENTS)]
        stand_ins = stack.enter_context(running(fleet.stand_ins, port, agents - _REAL_AGENTS))
        heard(stand_ins)
        # Untimed: the agents are still importing, and have yet to open their other connections.
        await_confirmations(port, kill_and_release(port, stand_ins, real)[0], agents)
        alone = 0.0
        if load.senders:
            heard(stack.enter_context(running(send, port, load)))
            time.sleep(_WARM_UP_SECONDS)
            meter = Meter(port)
            time.sleep(_ALONE_SECONDS)
            alone = meter.stored_a_second()

        meter, times, backlog = Meter(port), [], []
        for number in range(1, kills + 1):
            order, seconds = kill_and_release(port, stand_ins, real)
            times.append(seconds)
            backlog.append(meter.now()["loopstop_unanswered_bytes"])
            if number % _KILLS_IN_A_ROW == 0 or number == kills:
                await_confirmations(port, order, agents)
                time.sleep(_REST_SECONDS)
        killed, stopped, released = map(list, zip(*times, strict=True))
        return {
            "connected": meter.now()["loopstop_connected_agents"],
            "kill p50": milliseconds(killed, 50),
            "p99": milliseconds(killed, 99),
            "max": milliseconds(killed, 100),
            "real p50": milliseconds(stopped, 50),
            "real p99": milliseconds(stopped, 99),
            "release p99": milliseconds(released, 99),
            "spans/s before": alone * load.spans,
            "during": meter.stored_a_second() * load.spans,
            "least backlog KiB": min(backlog) / 1024,
            "503s": meter.exports("unavailable"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description="Time from a kill order to the last agent's stop.")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--load", choices=_LOADS, action="append")
    options = parser.parse_args()
    if options.kills < 1 or options.agents <= _REAL_AGENTS:
        parser.error(f"it takes at least one kill and {_REAL_AGENTS + 1} agents")
    prepare()

    print(f"{options.kills} kills for each load, on {os.cpu_count()} cores. Times are in ms.")
    table = Table("senders")
    for name in options.load or _LOADS:
        table.add(str(_LOADS[name]), measure(_LOADS[name], options.agents, options.kills))


if __name__ == "__main__":
    main()
