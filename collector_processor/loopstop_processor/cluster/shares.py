"""Divides the partitions evenly among the workers, and keeps a feed running for each that this one holds."""

import asyncio
import logging
import random
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from loopstop_processor.cluster.feed import Feed, Taker
from loopstop_processor.cluster.node import Node
from loopstop_processor.cluster.partitions import Partitions, lease_of
from loopstop_processor.errors import Unavailable

logger = logging.getLogger("loopstop.cluster")

_ROUND_SECONDS = 0.25
_HAND_OVER_SECONDS = 5.0
_RETRIED_AT_ONCE = 32
_WORKER = "worker."


class Holder(Taker, Protocol):
    def gain(self, partitions: set[int]) -> None: ...

    def lose(self, partitions: set[int], unstored: list[list[int]], is_orderly: bool) -> None: ...


class Shares:
    def __init__(self, node: Node, partitions: Partitions, holder: Holder, can_store: Callable[[], bool]):
        # It is replaced and never changed, so any thread may read it.
        self.feeds: dict[int, Feed] = {}
        self._connection, self._leases = node.spans, node.leases
        self._count, self._holder, self._can_store = partitions.count, holder, can_store
        self._own_lease = _WORKER + node.id
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="loopstop-shares", daemon=True)

    @property
    def parked(self) -> int:
        """Messages that could not be stored, and are to come again."""
        return sum(feed.parked for feed in self.feeds.values())

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with suppress(Unavailable):
            self._hand_over(set(self.feeds), self._own_lease)

    def _run(self) -> None:
        while not self._closing.wait(_ROUND_SECONDS):
            try:
                self._balance()
                self._retry()
            except Unavailable as error:
                logger.debug("Partitions cannot be shared out just now: %s", error)
            except Exception:
                logger.exception("Partitions could not be shared out.")

    def _balance(self) -> None:
        leases = self._leases
        if lost := self.feeds.keys() - self._held_by(leases.node):
            logger.warning("This node was taken for dead, and has lost %d partition(s).", len(lost))
            self._drop(lost, is_orderly=False)
        if not leases.is_current or not (leases.holds(self._own_lease) or leases.acquire(self._own_lease)):
            return
        workers = sorted({self._own_lease, *(one for one in leases.table.holders if one.startswith(_WORKER))})
        each, left_over = divmod(self._count, len(workers))
        share = each + (workers.index(self._own_lease) < left_over)
        held, free = self._held_by(leases.node), list(self._held_by(None))
        if len(held) > share:
            self._hand_over(set(sorted(held)[share:]))
        elif wanted := random.sample(free, min(share - len(held), len(free))):
            leases.acquire(*map(lease_of, wanted))
        if gained := self._held_by(leases.node) - self.feeds.keys():
            self._holder.gain(gained)
            self.feeds = self.feeds | self._connection.spawn(self._start_feeds(gained)).result()
            logger.info("This node now holds %d of %d partitions.", len(self.feeds), self._count)

    def _held_by(self, node: str | None) -> set[int]:
        return {one for one in range(self._count) if self._leases.holder(lease_of(one)) == node}

    async def _start_feeds(self, partitions: set[int]) -> dict[int, Feed]:
        def feed(partition: int) -> Feed:
            lease = lease_of(partition)
            return Feed(self._connection, partition, lambda: self._leases.holds(lease), self._holder)

        return {partition: feed(partition) for partition in partitions}

    def _hand_over(self, partitions: set[int], *other_leases: str) -> None:
        self._drop(partitions & self.feeds.keys(), is_orderly=True)
        self._leases.release(*map(lease_of, partitions), *other_leases)

    def _drop(self, partitions: set[int], is_orderly: bool) -> None:
        async def stop() -> list[list[list[int]]]:
            seconds = _HAND_OVER_SECONDS if is_orderly else 0
            return await asyncio.gather(*(self.feeds[one].stop(seconds) for one in partitions))

        unstored = [keys for of_a_feed in self._connection.spawn(stop()).result() for keys in of_a_feed]
        self.feeds = {one: feed for one, feed in self.feeds.items() if one not in partitions}
        self._holder.lose(partitions, unstored, is_orderly)

    def _retry(self) -> None:
        if not (waiting := [feed for feed in self.feeds.values() if feed.parked]):
            return
        if not self._can_store():
            # Only a write can show that the store is back.
            self._connection.call(random.choice(waiting).retry(1))
            return
        for feed in waiting:
            self._connection.call(feed.retry(max(0, _RETRIED_AT_ONCE - feed.in_hand)))
