"""Waiting for the work that has begun, without keeping more from beginning."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class UnderWay:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._ends: set[threading.Event] = set()

    @contextmanager
    def work(self) -> Iterator[None]:
        self._ends.add(end := threading.Event())
        try:
            yield
        finally:
            self._ends.remove(end)
            end.set()

    def wait(self) -> None:
        for end in self._ends.copy():
            end.wait()
