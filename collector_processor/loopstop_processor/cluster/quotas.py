"""Shared rate limits in a cluster. The holder of a lease gives every turn, and saves what it has given."""

import asyncio
import math
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from loopstop_detection.quotas import QuotaAnswer, QuotaRequest
from loopstop_detection.text import digest
from loopstop_processor.cluster.leases import Leases
from loopstop_processor.cluster.log import Log
from loopstop_processor.cluster.packing import pack, unpack
from loopstop_processor.cluster.wire import Wire
from loopstop_processor.errors import Unavailable
from loopstop_processor.quotas import Quota, Quotas

LEASE = "quotas"
# An agent waits a second, and then counts for itself.
_ANSWER_SECONDS = 0.7
_SAVE_SECONDS = 0.5
_KEPT_SECONDS = 7 * 86_400
_STEPS = 1000


class _Saved(NamedTuple):
    tool: str
    seconds: float
    # How many calls leave the window at each time.
    leaving: list[tuple[float, int]]


class SharedQuotas(Quotas):
    """It counts on the connection's loop."""

    def __init__(self, wire: Wire, leases: Leases) -> None:
        """Raises CannotStart."""
        super().__init__()
        self._wire, self._leases = wire, leases
        self._log = Log(wire.connection, "quotas", _KEPT_SECONDS)
        self._unsaved: set[tuple[str, float]] = set()
        self._is_counting = False
        self._closed = threading.Event()
        wire.answer("quotas", self._count)
        self._tend()
        self._thread = threading.Thread(target=self._run, name="loopstop-quotas", daemon=True)
        self._thread.start()

    async def answer(self, requests: list[QuotaRequest]) -> list[QuotaAnswer]:
        if holder := self._leases.holder(LEASE):
            asking = self._wire.ask("quotas", pack(list[QuotaRequest], requests), [holder], _ANSWER_SECONDS)
            if answer := (await asyncio.wrap_future(self._wire.connection.spawn(asking))).get(holder):
                return unpack(list[QuotaAnswer], answer)
        raise Unavailable("the node that counts shared rate limits does not answer")

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if self._is_counting:
            self._is_counting = False
            with suppress(Unavailable):
                self._save()
                self._leases.release(LEASE)

    async def _count(self, question: bytes) -> bytes:
        if not (self._is_counting and self._leases.holds(LEASE)):
            return b""
        requests = unpack(list[QuotaRequest], question)
        answers = await super().answer(requests)
        self._unsaved.update(
            (one.tool, one.seconds)
            for one, told in zip(requests, answers, strict=True)
            if not told.retry_after
        )
        return pack(list[QuotaAnswer], answers)

    def _run(self) -> None:
        while not self._closed.wait(_SAVE_SECONDS):
            self._tend()

    def _tend(self) -> None:
        with suppress(Unavailable):
            if self._leases.holder(LEASE) != self._wire.node:
                self._is_counting = False
                if self._leases.holder(LEASE) or not self._leases.acquire(LEASE):
                    return
            if self._is_counting:
                self._save()
            else:
                self._take_over()

    def _take_over(self) -> None:
        saved = [unpack(_Saved, entry.value) for entry in self._log.read(0, self._log.extent().last)]
        offset = time.monotonic() - time.time()
        self._quotas.clear()
        for tool, seconds, leaving in saved:
            latest = time.time() + seconds
            if calls := [
                min(at, latest) + offset for at, count in leaving if at > time.time() for _ in range(count)
            ]:
                self._quotas[tool, seconds] = Quota(seconds)
                self._quotas[tool, seconds].inherit(calls)
        self._remembered = sum(quota.remembered() for quota in self._quotas.values())
        self._is_counting = True

    def _save(self) -> None:
        for key in list(self._unsaved):
            tool, seconds = key
            offset, step = time.time() - time.monotonic(), max(seconds / _STEPS, 0.001)
            calls = self._wire.connection.call(self._take_unsaved(key))
            leaving = Counter(math.ceil((at + offset) / step) * step for at in calls)
            try:
                self._log.put(
                    f"{digest(tool, repr(seconds)):016x}",
                    pack(_Saved, _Saved(tool, seconds, [*leaving.items()])),
                )
            except Unavailable:
                self._unsaved.add(key)
                # NATS may have lost the bucket.
                self._log.extent()
                raise

    async def _take_unsaved(self, key: tuple[str, float]) -> list[float]:
        self._unsaved.discard(key)
        return self._quotas[key].leaving() if key in self._quotas else []
