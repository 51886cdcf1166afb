"""Work that is not killed, but may not go on yet: it is paused, or it is new and its breaker is open."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from loopstop._internal.errors import logger
from loopstop._internal.link import Link
from loopstop_detection.matches import Subject
from loopstop_detection.orders import Order
from loopstop_detection.recent import Recent
from loopstop_detection.text import printable

# A job that is restarted in a tight loop asks the server no more often than this.
_DENIAL_SECONDS = 1.0
# An exemption or a pause may expire, and nothing announces that.
_LONGEST_SLEEP_SECONDS = 1.0
_REMEMBERED = 4096


class Held(BaseException):
    """Takes an awaited request out of its client's synchronous code, to where it can wait."""


class Holds:
    """Waiting raises nothing. It ends when the work may go on or is killed, and the gate tells which."""

    def __init__(self, link: Link, obeys: Callable[[Order, Subject], bool]) -> None:
        self._link = link
        self._obeys = obeys
        self._lock = threading.RLock()
        self._sleepers: set[Callable[[], object]] = set()
        # By order and session: whether the server let it pass a breaker, and when.
        self._answers: Recent[tuple[str, str], tuple[bool, float]] = Recent(_REMEMBERED)
        self._told: Recent[tuple[str, str], Order] = Recent(_REMEMBERED)

    def pause(self, subject: Subject) -> Order | None:
        return self._first("pause", subject)

    def breaker(self, subject: Subject) -> Order | None:
        """The open breaker that this work has not been let past."""
        order = self._first("block", subject)
        return None if order is None or self._answer(order, subject) else order

    def has_to_ask(self, subject: Subject) -> bool:
        order = self._first("block", subject)
        return order is not None and self._answer(order, subject) is None

    def ask(self, subject: Subject) -> None:
        """Only the server knows which session is the trial, and which are at work in other processes."""
        if (order := self._first("block", subject)) and self._answer(order, subject) is None:
            answer = self._link.may_start(subject), time.monotonic()
            with self._lock:
                self._answers[order.id, subject.session] = answer

    def wait(self, subject: Subject) -> None:
        woken = threading.Event()
        with self._waking(woken.set):
            while self._is_held(subject):
                woken.wait(_LONGEST_SLEEP_SECONDS)
                woken.clear()

    async def wait_async(self, subject: Subject) -> None:
        if not is_on_a_loop() or not self.pause(subject):
            return
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        with self._waking(lambda: loop.call_soon_threadsafe(woken.set)):
            while self._is_held(subject):
                timer = loop.call_later(_LONGEST_SLEEP_SECONDS, woken.set)
                await woken.wait()
                woken.clear()
                timer.cancel()

    def wake(self) -> None:
        with self._lock:
            sleepers = list(self._sleepers)
        for wake in sleepers:
            with suppress(RuntimeError):  # Its loop has closed.
                wake()

    def _is_held(self, subject: Subject) -> bool:
        order = self.pause(subject)
        if order is None or any(self._obeys(kill, subject) for kill in self._link.feed.reaching(subject)):
            return False
        with self._lock:
            told = self._told.get((order.id, subject.session))
            self._told[order.id, subject.session] = order
        # Again when the server's copy takes the place of ours: until it had one, it could keep no word of it.
        if told is not order:
            self._link.acknowledge(order, "waiting", subject.session)
        if told is None:
            reason = printable(order.reason).rstrip(".")
            logger.warning("Loopstop paused this agent: %s. To go on: loopstop approve %s", reason, order.id)
        return True

    def _first(self, effect: str, subject: Subject) -> Order | None:
        orders = self._link.feed.holding(subject)
        return next((one for one in orders if one.effect == effect and self._obeys(one, subject)), None)

    def _answer(self, order: Order, subject: Subject) -> bool | None:
        if (answer := self._answers.get((order.id, subject.session))) is None:
            return None
        allowed, at = answer
        return allowed if allowed or time.monotonic() - at < _DENIAL_SECONDS else None

    @contextmanager
    def _waking(self, wake: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._sleepers.add(wake)
        try:
            yield
        finally:
            with self._lock:
                self._sleepers.discard(wake)


def is_on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def would_block_a_loop() -> bool:
    # A notebook runs every cell on a loop, and means it to wait.
    return is_on_a_loop() and "ipykernel" not in sys.modules
