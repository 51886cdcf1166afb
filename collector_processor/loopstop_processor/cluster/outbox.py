"""Publishes parcels: in order within a partition, and many to a message."""

import asyncio
import logging
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from nats.js.errors import APIError

from loopstop_processor.cluster import pieces
from loopstop_processor.cluster.connection import FAILURES, RETRY_SECONDS, Connection, unavailable
from loopstop_processor.cluster.parcels import Parcels, packed
from loopstop_processor.cluster.partitions import Partitions, subject_of
from loopstop_processor.errors import Unavailable

logger = logging.getLogger("loopstop.cluster")

# An exporter waits 10 s for its answer.
_PATIENCE_SECONDS = 8.0
_ANSWER_SECONDS = 4.0
# A message costs about the same however small, so after each the next is left to gather.
_REST_SECONDS = 0.02
# The limits of the stream, of the server and of the account.
_FULL = (10077, 10023, 10002)


@dataclass(slots=True)
class _Consignment:
    outcome: Future[Unavailable | None]
    parcels_left: int
    give_up_at: float


class Outbox:
    def __init__(self, connection: Connection, partitions: Partitions) -> None:
        self.failing = False
        self._connection, self._size = connection, partitions.largest_message
        self._waiting: dict[int, deque[tuple[bytes, _Consignment]]] = {}
        self._publishers: set[asyncio.Task[None]] = set()

    def send(self, parcels: Parcels) -> Future[Unavailable | None]:
        """From any thread. The outcome is None once JetStream has them all. If not, it may have some."""
        ready = [(to, one) for to, parcel in parcels.items() for one in packed(parcel, self._size)]
        consignment = _Consignment(Future(), len(ready), time.monotonic() + _PATIENCE_SECONDS)
        if ready:
            self._connection.loop.call_soon_threadsafe(self._enqueue, ready, consignment)
        else:
            consignment.outcome.set_result(None)
        return consignment.outcome

    def close(self) -> None:
        async def finish() -> None:
            while self._publishers:
                await asyncio.wait(self._publishers)

        with suppress(Unavailable):
            self._connection.call(finish(), _ANSWER_SECONDS)

    def _enqueue(self, ready: list[tuple[int, bytes]], consignment: _Consignment) -> None:
        for partition, parcel in ready:
            if partition not in self._waiting:
                self._waiting[partition] = deque()
                self._publishers.add(publisher := asyncio.create_task(self._work_off(partition)))
                publisher.add_done_callback(self._publishers.discard)
            self._waiting[partition].append((parcel, consignment))

    async def _work_off(self, partition: int) -> None:
        waiting = self._waiting[partition]
        while waiting:
            group: list[tuple[bytes, _Consignment]] = []
            size = 0
            while waiting and (not group or size + len(waiting[0][0]) <= self._size):
                parcel, consignment = waiting.popleft()
                if not consignment.outcome.done():
                    group.append((parcel, consignment))
                    size += len(parcel)
            was_all = not waiting
            if group:
                await self._deliver(subject_of(partition), group)
            if was_all:
                await asyncio.sleep(_REST_SECONDS)
        del self._waiting[partition]

    async def _deliver(self, subject: str, group: list[tuple[bytes, _Consignment]]) -> None:
        message, give_up_at = b"".join(parcel for parcel, _ in group), group[0][1].give_up_at
        refusal = None
        try:
            if len(message) <= self._size:
                await self._publish(subject, message, give_up_at)
            else:
                await self._publish_in_pieces(subject, message, give_up_at)
        except FAILURES as error:
            refusal = Unavailable("the queue of spans is full") if _is_full(error) else unavailable(error)
            if not self.failing:
                logger.error("Spans cannot be queued, and senders are told to retry: %s", refusal)
        self.failing = refusal is not None
        for _, consignment in group:
            consignment.parcels_left -= 1
            if (refusal or not consignment.parcels_left) and not consignment.outcome.done():
                consignment.outcome.set_result(refusal)

    async def _publish_in_pieces(self, subject: str, message: bytes, give_up_at: float) -> None:
        own = pieces.new_subject()
        try:
            places = [
                b"%d" % await self._publish(own, message[at : at + self._size], give_up_at)
                for at in range(0, len(message), self._size)
            ]
            await self._publish(subject, b" ".join(places), give_up_at, {pieces.HEADER: own})
        except FAILURES:
            await pieces.discard(self._connection.jetstream, own)
            raise

    async def _publish(
        self, subject: str, message: bytes, give_up_at: float, headers: dict[str, str] | None = None
    ) -> int:
        """A second try may make a copy, which its worker drops like a sender's."""
        while True:
            try:
                sent = self._connection.jetstream.publish(subject, message, _ANSWER_SECONDS, headers=headers)
                return (await sent).seq
            except FAILURES as error:
                if _is_full(error) or time.monotonic() + RETRY_SECONDS > give_up_at:
                    raise
            await asyncio.sleep(RETRY_SECONDS)


def _is_full(error: Exception) -> bool:
    return isinstance(error, APIError) and error.err_code in _FULL
