"""How long from the step that completes a loop until the server's order has stopped the agent?

    python benchmarks/loop_latency.py [--loops 100]

The agent is a process with the whole library, under a policy of its own that lets it repeat itself, so only
the server can stop it. It makes one call five times, 0.05 to 0.3 s apart, and then waits in a tool. The clock
runs from the end of the fifth call until its code catches `AgentKilled`: export, the queue, detection, the
order's commit and the push are all within it.

The load is that of `ingest.py`, in batches of 512. Full load is measured first, on the same server, and the
eight senders are then paced to half of it.
"""

import argparse
import asyncio
import logging
import random
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from ingest import BATCH, SENDERS
from senders import Load, send
from serving import Meter, Table, heard, milliseconds, prepare, running, server

import loopstop

_LAPS = 5
_PAUSE_SECONDS = (0.05, 0.3)
_WARM_UP_SECONDS = 3
_FULL_LOAD_SECONDS = 8
_LENIENT = 'detectors = { repeat = { action = "off" }, cycle = { action = "off" } }'
# Or it would rightly refuse the sixth session.
_NO_BREAKER = 'breaker = { kills = "off" }'


def looping_agent(url: str, policy: Path, pipe: Connection) -> None:
    loopstop.init(url=url, policy=policy, service="looper")
    logging.getLogger("loopstop").setLevel(logging.ERROR)

    @loopstop.tool
    async def search(query: str) -> str:
        await asyncio.sleep(random.uniform(*_PAUSE_SECONDS))
        return "The same page as before."

    @loopstop.tool
    async def wait() -> None:
        await asyncio.Event().wait()

    async def seconds_to_stop() -> float:
        completed = None
        try:
            async with loopstop.session():
                for _ in range(_LAPS):
                    await search("the answer")
                completed = time.monotonic()
                await wait()
        except loopstop.AgentKilled as killed:
            if completed and killed.order:
                return time.monotonic() - completed
        raise AssertionError("the agent was not stopped by the server at its fifth call")

    with asyncio.Runner() as runner:
        while pipe.recv():
            pipe.send(runner.run(seconds_to_stop()))


def measure(port: int, agent: Connection, loops: int) -> dict[str, float]:
    meter, times = Meter(port), []
    for _ in range(loops):
        agent.send("loop")
        times.append(heard(agent))
    return {
        "p50 ms": milliseconds(times, 50),
        "p99 ms": milliseconds(times, 99),
        "max ms": milliseconds(times, 100),
        "spans/s": meter.spans_a_second(),
    }


def full_load(port: int) -> float:
    with running(send, port, Load(SENDERS, BATCH, stamped=True)) as senders:
        heard(senders)
        time.sleep(_WARM_UP_SECONDS)
        meter = Meter(port)
        time.sleep(_FULL_LOAD_SECONDS)
        return meter.stored_a_second() * BATCH


def main() -> None:
    parser = argparse.ArgumentParser(description="Time from a loop's last step to the agent's stop.")
    parser.add_argument("--loops", type=int, default=100)
    loops = parser.parse_args().loops
    prepare()
    table = Table("load")
    with tempfile.TemporaryDirectory() as folder:
        (own := Path(folder, "agent.toml")).write_text(_LENIENT)
        (servers := Path(folder, "server.toml")).write_text(_NO_BREAKER)
        with (
            server("--policy", str(servers)) as port,
            running(looping_agent, f"http://127.0.0.1:{port}", own) as agent,
        ):
            full = full_load(port)
            half = Load(SENDERS, BATCH, seconds=SENDERS * BATCH / (full / 2), stamped=True)
            with running(send, port, half) as senders:
                heard(senders)
                time.sleep(_WARM_UP_SECONDS)
                table.add(f"half of {full:,.0f} spans/s", measure(port, agent, loops))
            table.add("idle", measure(port, agent, max(1, loops // 4)))


if __name__ == "__main__":
    main()
