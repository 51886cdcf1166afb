"""Messages and questions between nodes, over core NATS. Any of them may be lost, and none is kept."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

from nats.aio.msg import Msg

from loopstop_detection.recent import Recent
from loopstop_processor.cluster.connection import FAILURES, Connection
from loopstop_processor.cluster.packing import HEADROOM_BYTES

logger = logging.getLogger("loopstop.cluster")

# The sender, the subject's last part, and the message.
Hearer = Callable[[str, str, bytes], None]
Answerer = Callable[[bytes], Awaitable[bytes]]

_EVERYONE = "all"


class Wire:
    """Hearers, answerers and `ask` run on the connection's loop. The rest is for any other thread."""

    def __init__(self, connection: Connection, node: str) -> None:
        """Raises CannotStart."""
        self.connection, self.node = connection, node
        self._numbers = itertools.count()
        self._answerers: dict[str, Answerer] = {}
        self._asked: dict[str, Callable[[str, bytes], None]] = {}
        self._pieces: Recent[tuple[bytes, bytes], list[bytes]] = Recent(64)
        self.listen("answer", lambda sender, number, body: self._asked.get(number, _too_late)(sender, body))

    def listen(self, topic: str, hear: Hearer) -> None:
        """Hear what is for this node or for all, its own words included. Raises CannotStart."""

        async def receive(message: Msg) -> None:
            label, _, piece = message.data.partition(b"\n")
            sender, number, count = label.split()
            pieces = [*self._pieces.pop((sender, number), ()), piece]
            if len(pieces) < int(count):
                self._pieces[sender, number] = pieces
                return
            try:
                hear(sender.decode(), message.subject.rpartition(".")[2], b"".join(pieces))
            except ValueError:
                logger.warning("Node %s has sent %s that this node cannot read.", sender.decode(), topic)

        async def subscribe() -> None:
            for whom in (_EVERYONE, self.node):
                await self.connection.client.subscribe(f"loopstop.wire.{topic}.{whom}.*", cb=receive)

        self.connection.set_up(subscribe)

    def tell(self, topic: str, body: bytes, whom: str = _EVERYONE) -> None:
        self.connection.spawn(self._send(topic, whom, "told", body))

    def answer(self, topic: str, answerer: Answerer) -> None:
        """Raises CannotStart."""

        async def reply(asker: str, number: str, question: bytes) -> None:
            with suppress(ValueError):
                await self._send("answer", asker, number, await answerer(question))

        def hear(asker: str, number: str, question: bytes) -> None:
            if asker != self.node:
                self.connection.spawn(reply(asker, number, question))

        self._answerers[topic] = answerer
        self.listen(topic, hear)

    async def ask(
        self, topic: str, question: bytes, nodes: Collection[str], seconds: float
    ) -> dict[str, bytes]:
        """The answers that come in time, by node. This node's own needs no NATS."""
        number, others, answers = str(next(self._numbers)), set(nodes) - {self.node}, dict[str, bytes]()
        all_in = asyncio.Event()

        def take(sender: str, answer: bytes) -> None:
            answers[sender] = answer
            if others <= answers.keys():
                all_in.set()

        self._asked[number] = take
        try:
            is_sent = others and await self._send(
                topic, min(others) if len(others) == 1 else _EVERYONE, number, question
            )
            if self.node in nodes:
                answers[self.node] = await self._answerers[topic](question)
            if is_sent:
                with suppress(TimeoutError):
                    await asyncio.wait_for(all_in.wait(), seconds)
        finally:
            del self._asked[number]
        return answers

    async def _send(self, topic: str, whom: str, last: str, body: bytes) -> bool:
        client = self.connection.client
        size = client.max_payload - HEADROOM_BYTES
        starts = range(0, len(body) or 1, size)
        label = f"{self.node} {next(self._numbers)} {len(starts)}\n".encode()
        try:
            for start in starts:
                await client.publish(
                    f"loopstop.wire.{topic}.{whom}.{last}", label + body[start : start + size]
                )
        except FAILURES:
            return False
        return True


def _too_late(sender: str, answer: bytes) -> None:
    pass
