"""The load of the benchmarks: senders of OTLP over HTTP, each with a connection of its own."""

import asyncio
import os
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import workload

# As the library's exporter waits after a refusal.
_FIRST_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 5.0
_LEAST_SESSIONS = 128


@dataclass(frozen=True)
class Load:
    senders: int
    spans: int
    # Between one sender's exports. With none, it exports again as soon as it is answered.
    seconds: float = 0
    # As Loopstop's library sends them, or as any other GenAI instrumentor does.
    stamped: bool = False

    def __str__(self) -> str:
        return f"{self.senders:,} x {self.spans:,} spans" if self.senders else "idle"


def send(port: int, load: Load, pipe: Connection) -> None:
    """Reports when it begins. Whenever it is asked, it gives the answers' times since it was last asked."""
    # Real senders use other machines' cores. These must not take the server's or the agents'.
    os.nice(10)
    if load.spans < workload.SESSION_STEPS:
        bodies = workload.healthy(load.spans, 1, load.stamped)
    else:
        bodies = workload.healthy(load.spans, _LEAST_SESSIONS, load.stamped)
    times: list[float] = []

    def report() -> None:
        pipe.recv()
        pipe.send(times)
        times.clear()

    async def all_senders() -> None:
        asyncio.get_running_loop().add_reader(pipe.fileno(), report)
        senders = (export(port, workload.endless(bodies), load.seconds, times) for _ in range(load.senders))
        await asyncio.gather(*senders)

    pipe.send(time.monotonic())
    asyncio.run(all_senders())


async def export(port: int, bodies: Iterator[bytes], seconds: float, times: list[float]) -> None:
    """An answer is timed from when its export was due, so a sender that falls behind hides no wait."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/traces HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/x-protobuf\r\n"

    async def is_stored(body: bytes) -> bool:
        writer.write(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
        answer = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(answer.partition(b"content-length: ")[2].split()[0]))
        if (status := int(answer.split()[1])) not in (200, 503):
            raise ConnectionError(f"an export was answered with {status}")
        return status == 200

    due = time.monotonic() + random.uniform(0, seconds)
    for body in bodies:
        await asyncio.sleep(due - time.monotonic())
        pause = _FIRST_RETRY_SECONDS
        while not await is_stored(body):
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
        times.append(time.monotonic() - due)
        due = due + seconds if seconds else time.monotonic()
    writer.close()
