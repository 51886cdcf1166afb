"""A bounded queue with a thread that delivers it, so that the agent never waits for a disk or a socket."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from loopstop._internal.errors import shielded, warn_once

T = TypeVar("T")

MAX_BYTES = 16 << 20
_BATCH_BYTES = 2 << 20
# Whatever this adds, it adds to the time that a kill by the server takes.
_LINGER_SECONDS = 0.02
_FIRST_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 5.0


class Outbox(Generic[T]):
    """Fresh items go out while older ones wait to be tried again. When it is full, the oldest are dropped.

    `deliver` returns False to have its batch tried again later.
    """

    def __init__(
        self, name: str, deliver: Callable[[list[T]], bool], linger: float = _LINGER_SECONDS
    ) -> None:
        self._linger = linger
        self._name = name
        self._deliver = deliver
        self._changed = threading.Condition()
        self._fresh: deque[tuple[T, int]] = deque()
        self._refused: deque[tuple[T, int]] = deque()
        self._bytes = 0
        self._retry_at = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"loopstop {name}", daemon=True)
        self._thread.start()

    def put(self, item: T, size: int) -> None:
        dropped = False
        with self._changed:
            while self._bytes + size > MAX_BYTES and (oldest := self._refused or self._fresh):
                self._bytes -= oldest.popleft()[1]
                dropped = True
            self._fresh.append((item, size))
            self._bytes += size
            self._changed.notify()
        if dropped:
            warn_once(self._name, f"Loopstop's queue of {self._name} is full, and drops the oldest.")

    def close(self) -> None:
        """Give what is left one more try."""
        with self._changed:
            self._closing.set()
            self._changed.notify()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0, deadline - time.monotonic()))

    def _run(self) -> None:
        while self._await_work():
            self._closing.wait(self._linger)
            self._send(self._fresh)
            if self._refused and (self._closing.is_set() or time.monotonic() >= self._retry_at):
                if self._send(self._refused):
                    self._retry_seconds = _FIRST_RETRY_SECONDS
                elif self._closing.is_set():
                    return
                else:
                    self._retry_at = time.monotonic() + self._retry_seconds
                    self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)

    def _await_work(self) -> bool:
        with self._changed:
            patience = max(0, self._retry_at - time.monotonic()) if self._refused else None
            self._changed.wait_for(lambda: self._fresh or self._closing.is_set(), patience)
            return bool(self._fresh or self._refused or not self._closing.is_set())

    def _send(self, queue: deque[tuple[T, int]]) -> bool:
        batch, size = [], 0
        with self._changed:
            while queue and size < _BATCH_BYTES:
                batch.append(queue.popleft())
                size += batch[-1][1]
            self._bytes -= size
        done = True
        with shielded(f"sending {self._name}"):
            done = not batch or self._deliver([item for item, _ in batch])
        if not done:
            with self._changed:
                self._bytes += size
                if queue is self._refused:
                    self._refused.extendleft(reversed(batch))
                else:
                    self._refused.extend(batch)
        return done
