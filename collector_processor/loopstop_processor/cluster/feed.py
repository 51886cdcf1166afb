"""One partition's messages, in order and with none left out, from a durable consumer.

JetStream sends an unacknowledged message again only after a wait, and newer ones meanwhile. Judged in that
order, healthy work could look like a loop. So wherever a message may have gone to someone else or been lost,
the consumer is made anew, and begins at the oldest that is not acknowledged.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

import orjson
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js import api
from nats.js.errors import NotFoundError

from loopstop_detection.recent import Recent
from loopstop_processor.cluster import pieces
from loopstop_processor.cluster.connection import FAILURES, REQUEST_SECONDS, RETRY_SECONDS, Connection
from loopstop_processor.cluster.partitions import STREAM, subject_of

_PULL_SECONDS = 1.0
_ACK_WAIT_SECONDS = 60
_NO_ROOM_SECONDS = 0.02
_REMEMBERED = 4096
_PULL_EXPIRED = "408"


@dataclass(slots=True)
class Delivery:
    partition: int
    body: bytes
    # Whether this node has tried before, and could not store or forward it.
    is_retry: bool
    # To be called once, from any thread, with whether it is safe elsewhere.
    settle: Callable[[bool], object]
    # Those of its steps that the engine has been given.
    keys: list[int] = field(default_factory=list)


class Taker(Protocol):
    def take(self, delivery: Delivery) -> None: ...

    def room(self) -> int:
        """How many messages a feed may ask for now."""


class Feed:
    """For the connection's loop."""

    def __init__(self, connection: Connection, partition: int, holds: Callable[[], bool], taker: Taker):
        # How long the latest message had waited, by this node's clock against that of NATS.
        self.lag_seconds = 0.0
        self._connection, self._partition, self._holds, self._taker = connection, partition, holds, taker
        self._name = f"partition_{partition}"
        # The consumer's number for the last delivery that arrived.
        self._arrived = -1
        # By place in the stream: where to acknowledge those in hand, and those that wait for the store.
        self._in_hand: dict[int, str] = {}
        self._parked: dict[int, str] = {}
        self._unstored: dict[int, list[int]] = {}
        self._stored: Recent[int, None] = Recent(_REMEMBERED)
        self._task = asyncio.create_task(self._run())

    @property
    def in_hand(self) -> int:
        return len(self._in_hand)

    @property
    def parked(self) -> int:
        return len(self._parked)

    async def retry(self, most: int) -> None:
        """Have some that could not be stored sent again. Till then they take no memory here."""
        for place in list(islice(self._parked, most)):
            if reply := self._parked.pop(place, None):
                await self._say(reply, Msg.Ack.Nak)

    async def stop(self, seconds: float) -> list[list[int]]:
        """Wait so long for those in hand. Returns the `keys` of each delivery that is not stored."""
        give_up_at = time.monotonic() + seconds
        # The client swallows a cancellation that finds it writing.
        while self._task.cancel():
            await asyncio.wait([self._task], timeout=RETRY_SECONDS)
        while self._in_hand and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(_NO_ROOM_SECONDS)
        return list(self._unstored.values())

    async def _run(self) -> None:
        client = self._connection.client
        while True:
            with suppress(*FAILURES):
                inbox = await client.subscribe(client.new_inbox())
                try:
                    if self._holds():
                        await self._attach()
                        while await self._pull(inbox):
                            pass
                finally:
                    with suppress(*FAILURES):
                        await inbox.unsubscribe()
            await asyncio.sleep(RETRY_SECONDS)

    async def _attach(self) -> None:
        jetstream = self._connection.jetstream
        with suppress(NotFoundError):
            state = await jetstream.consumer_info(STREAM, self._name)
            if state.delivered and (
                not state.num_ack_pending or state.delivered.consumer_seq <= self._arrived
            ):
                self._arrived = state.delivered.consumer_seq
                return
            self._arrived = -1
            await jetstream.delete_consumer(STREAM, self._name)
        wanted = api.ConsumerConfig(
            durable_name=self._name,
            filter_subject=subject_of(self._partition),
            ack_policy=api.AckPolicy.EXPLICIT,
            ack_wait=_ACK_WAIT_SECONDS,
            # Detection goes on while the store is away and nothing can be acknowledged.
            max_ack_pending=-1,
        )
        await jetstream.add_consumer(STREAM, wanted)
        self._arrived = 0

    async def _pull(self, inbox: Subscription) -> bool:
        """Whether all went as it should. The client's own `fetch` hides the signs that it did not."""
        while not (batch := self._taker.room()):  # noqa: ASYNC110 (room is made on other threads)
            await asyncio.sleep(_NO_ROOM_SECONDS)
        request = orjson.dumps({"batch": batch, "expires": int(_PULL_SECONDS * 1e9)})
        subject = f"{api.DEFAULT_PREFIX}.CONSUMER.MSG.NEXT.{STREAM}.{self._name}"
        await self._connection.client.publish(subject, request, inbox.subject)
        for _ in range(batch):
            message = await inbox.next_msg(_PULL_SECONDS + REQUEST_SECONDS)
            if not message.reply:
                self.lag_seconds = 0.0
                return (message.headers or {}).get(api.Header.STATUS) == _PULL_EXPIRED and self._holds()
            about = message.metadata
            if about.sequence.consumer > self._arrived + 1 or not self._holds():
                return False
            await self._receive(about.sequence.stream, message)
            self._arrived = about.sequence.consumer
            self.lag_seconds = max(0.0, time.time() - about.timestamp.timestamp())
        return True

    async def _receive(self, place: int, message: Msg) -> None:
        for known in (self._in_hand, self._parked):
            if place in known:
                known[place] = message.reply
                return
        body: bytes | None = message.data
        if in_pieces := (message.headers or {}).get(pieces.HEADER, ""):
            body = await pieces.joined(self._connection.jetstream, message.data)
        if place in self._stored or not body:
            await self._say(message.reply, Msg.Ack.Ack)
            return

        def settle(is_safe: bool) -> None:
            if not self._connection.loop.is_closed():
                self._connection.spawn(self._settle(place, is_safe, in_pieces))

        delivery = Delivery(self._partition, body, place in self._unstored, settle)
        self._in_hand[place], self._unstored[place] = message.reply, delivery.keys
        self._taker.take(delivery)

    async def _settle(self, place: int, is_safe: bool, in_pieces: str) -> None:
        if is_safe:
            self._stored[place] = None
            del self._unstored[place]
            await self._say(self._in_hand[place], Msg.Ack.Ack)
            if in_pieces:
                await pieces.discard(self._connection.jetstream, in_pieces)
        else:
            self._parked[place] = self._in_hand[place]
        del self._in_hand[place]

    async def _say(self, reply: str, word: bytes) -> None:
        # If this is lost, the message comes again after its wait.
        with suppress(*FAILURES):
            await self._connection.client.publish(reply, word)
