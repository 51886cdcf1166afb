"""Counts that every node keeps in memory, and tells the others of through a bucket.

A node writes what it has counted on a page, and puts the page under one key a few times a second, until the
page is full or a minute old. So no two nodes write one key, a retry counts nothing twice, and a new node
reads a page a minute to catch up.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from loopstop_detection.recent import Recent
from loopstop_processor.cluster.connection import Connection
from loopstop_processor.cluster.log import Log
from loopstop_processor.cluster.packing import pack, unpack
from loopstop_processor.errors import Unavailable

logger = logging.getLogger("loopstop.cluster")

K = TypeVar("K")
V = TypeVar("V")

_WRITE_SECONDS = 0.2
_LOOK_SECONDS = 1.0
_STALE_SECONDS = 3.0
_PAGE_SECONDS = 60
_PAGE_LINES = 400
# While NATS is away. What is dropped makes a count too low, which stops nobody.
_UNWRITTEN_PAGES = 500


@dataclass(slots=True)
class _Page(Generic[K, V]):
    number: int
    began: float = field(default_factory=time.monotonic)
    lines: dict[K, V] = field(default_factory=dict)
    is_written: bool = True


class Tally(Generic[K, V]):
    """Safe to share between threads."""

    def __init__(
        self,
        connection: Connection,
        node: str,
        name: str,
        line: Any,
        max_age: float,
        most_news: int | None = None,
    ) -> None:
        """`line` is the type `tuple[K, V]`. Raises CannotStart."""
        self._log, self._node, self._shape = Log(connection, name, max_age), node, list[line]
        self._lock, self._writing, self._reading = threading.Lock(), threading.Lock(), threading.Lock()
        self._pages = deque([_Page[K, V](0)], maxlen=_UNWRITTEN_PAGES)
        self._news: deque[tuple[K, V | None, V]] = deque(maxlen=most_news)
        # The key and the lines of the page that was last read of each node.
        self._latest: Recent[str, tuple[str, dict[K, V]]] = Recent(1000)
        self._bucket, self._revision, self._rung_for = "", 0, 0
        self._looked_at = -_STALE_SECONDS
        # Whether all that was written before this node started has been taken from `news`.
        self.has_caught_up = False
        self._closed = threading.Event()
        self._log.listen(lambda revision: setattr(self, "_rung_for", revision))
        self._thread = threading.Thread(target=self._run, name=f"loopstop-{name}", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return time.monotonic() - self._looked_at < _STALE_SECONDS

    def note(self, key: K, change: Callable[[V | None], V]) -> None:
        """`change` is given what the current page says of this key."""
        with self._lock:
            page = self._pages[-1]
            if len(page.lines) >= _PAGE_LINES or time.monotonic() - page.began > _PAGE_SECONDS:
                self._pages.append(page := _Page(page.number + 1))
            page.lines[key], page.is_written = change(page.lines.get(key)), False

    def news(self) -> Iterator[tuple[K, V | None, V]]:
        """The lines that other nodes have changed: the key, what its page said before, and what it says."""
        has_looked = self._looked_at > 0
        while self._news:
            yield self._news.popleft()
        self.has_caught_up = has_looked

    def write(self) -> None:
        """Raises Unavailable."""
        with self._writing:
            for page in [page for page in self._pages.copy() if not page.is_written]:
                with self._lock:
                    lines, page.is_written = list(page.lines.items()), True
                try:
                    self._log.put(f"{self._node}.{page.number}", pack(self._shape, lines))
                except Unavailable:
                    page.is_written = False
                    raise
            with self._lock:
                while len(self._pages) > 1 and self._pages[0].is_written:
                    self._pages.popleft()

    def look(self) -> None:
        """Read all that has been written. Raises Unavailable."""
        with self._reading:
            asked_at, extent = time.monotonic(), self._log.extent()
            if extent.identity != self._bucket:
                self._bucket, self._revision = extent.identity, 0
            self._read(extent.last)
            self._looked_at = asked_at

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        with suppress(Unavailable):
            self.write()

    def _run(self) -> None:
        while True:
            # The journal says when NATS is away.
            with suppress(Unavailable):
                if time.monotonic() - self._looked_at > _LOOK_SECONDS:
                    self.look()
                with self._reading:
                    self._read(self._rung_for)
                self.write()
            if self._closed.wait(_WRITE_SECONDS):
                return

    def _read(self, until: int) -> None:
        for entry in self._log.read(self._revision, until):
            self._revision, node = entry.revision, entry.key.partition(".")[0]
            if node == self._node:
                continue
            try:
                lines = dict(unpack(self._shape, entry.value))
            except ValueError:
                logger.warning("Node %s has counted something that this node cannot read.", node)
                continue
            key, before = self._latest.get(node, ("", {}))
            before = before if key == entry.key else {}
            self._latest[node] = entry.key, lines
            self._news.extend(
                (key, before.get(key), now)
                for key, now in lines.items()
                if key not in before or before[key] != now
            )
