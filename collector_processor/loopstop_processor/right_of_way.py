"""Lets the kill switch go ahead of the work on spans.

Python runs one thread at a time, and a thread gives up its turn at each system call. Beside a thread that
only computes, each of a thousand sends would wait a whole switch interval. So such threads stand aside while
the event loop or the control file is in use. The interpreter's lock is one to a process, and so is this.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# However busy the rest is, spans get a fifth of the time: they are how loops are found.
_PATIENCE_SECONDS = 0.02
_TURN_SECONDS = 0.005


class RightOfWay:
    """Any number of threads can have it, each within a `with`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._freed = threading.Condition(self._lock)
        self._turn_ends = 0.0
        self._no_turn_before = 0.0

    def take(self) -> None:
        with self._lock:
            self._holders += 1

    def leave(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._freed.notify_all()

    def insist(self, seconds: float) -> None:
        """For this long, nobody who waits is given a turn."""
        self._turn_ends, self._no_turn_before = 0.0, time.monotonic() + seconds

    def give_way(self) -> None:
        """To be called between small pieces of long work, with no lock held."""
        if self._holders and time.monotonic() >= self._turn_ends:
            with self._lock:
                # A turn is for all who wait, or each would add its own to an order's time.
                while self._holders and not self._freed.wait(_PATIENCE_SECONDS):
                    if time.monotonic() >= self._no_turn_before:
                        self._turn_ends = time.monotonic() + _TURN_SECONDS
                        self._freed.notify_all()
                        return

    def giving_way(self, pieces: Iterable[T]) -> Iterator[T]:
        for piece in pieces:
            if self._holders:
                self.give_way()
            yield piece

    def __enter__(self) -> None:
        self.take()

    def __exit__(self, *_: object) -> None:
        self.leave()


right_of_way = RightOfWay()
