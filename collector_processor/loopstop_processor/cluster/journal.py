"""The journal of a cluster. A bucket holds each change under a key of its own, and every node applies them
all, in the bucket's order, to its own file.

That order settles each race. Create-only keys would not: NATS 2.9 can accept two creates of one key.
"""

import itertools
import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from loopstop_processor.cluster.connection import RETRY_SECONDS, START_SECONDS, Connection
from loopstop_processor.cluster.log import Entry, Extent, Log
from loopstop_processor.cluster.packing import pack, unpack
from loopstop_processor.control_file import ControlFile
from loopstop_processor.errors import CannotStart, Unavailable
from loopstop_processor.journal import Journal, Sequel

logger = logging.getLogger("loopstop.cluster")

# Counted from when NATS last answered: enough for an election, and no wait at all in a long outage.
_PATIENCE_SECONDS = {False: 12.0, True: 60.0}
_LOOK_SECONDS = 0.5
_DOUBT_SECONDS = 2.0
# A copy is whole once it has had all that the bucket held, and sound while it has skipped nothing.
_PLACE = """
    CREATE TABLE IF NOT EXISTS cluster_place (
        bucket TEXT NOT NULL, revision INTEGER NOT NULL, key TEXT NOT NULL,
        is_whole INTEGER NOT NULL, is_sound INTEGER NOT NULL
    )
"""


class TooLong(Unavailable):
    """For one message of NATS."""


class SharedJournal(Journal):
    def __init__(self, file: ControlFile, connection: Connection, node: str) -> None:
        super().__init__(file)
        self.log = Log(connection, "control")
        self._node, self._numbers = node, itertools.count(1)
        self._applying = threading.local()
        self._reading = threading.Lock()
        self._rung, self._closed = threading.Event(), threading.Event()
        self._rung_for = 0
        self._answered_at = time.monotonic()
        self._awaited: set[str] = set()
        self._hand_over: Callable[[], None] = lambda: None
        self._thread = threading.Thread(target=self._follow, name="loopstop-journal", daemon=True)
        with file.held() as db:
            db.execute(_PLACE)
            place = db.execute("SELECT * FROM cluster_place WHERE is_sound").fetchone()
        self._bucket: str | None = place["bucket"] if place else None
        # The revision and the key of the last change that was applied.
        self._place: tuple[int, str] = (place["revision"], place["key"]) if place else (0, "")
        self._is_whole = bool(place and place["is_whole"])

    def join(self, hand_over: Callable[[], None]) -> None:
        """Catch up, once every handler is there. Raises CannotStart.

        `hand_over` is to `write` all that the file holds, and is called when the bucket is a stranger to it.
        """
        self._hand_over = hand_over
        self.log.listen(self._ring)
        deadline = time.monotonic() + (_PATIENCE_SECONDS[False] if self._is_whole else START_SECONDS)
        # A sync for each entry would slow a new node's start. What a power cut loses is read again.
        self._sync("NORMAL")
        while True:
            try:
                self._look()
                break
            except Unavailable as error:
                if time.monotonic() < deadline:
                    time.sleep(RETRY_SECONDS)
                elif self._is_whole:
                    logger.warning("This node starts with the orders that it last heard of. %s.", error)
                    break
                else:
                    raise CannotStart(f"cannot read the cluster's orders. {error}") from None
        self._sync("FULL")
        self._thread.start()

    def commit(self, change: object, patient: bool = False) -> None:
        for value in self._pieces(change):
            key = self._new_key(change)
            self._awaited.add(key)
            try:
                self._see_through(key, value, _PATIENCE_SECONDS[patient])
            finally:
                self._awaited.discard(key)

    def write(self, change: object) -> None:
        """Try once, and do not wait for it to be applied. Raises Unavailable."""
        for value in self._pieces(change):
            self.log.put(self._new_key(change), value)

    def is_own(self) -> bool:
        return bool(getattr(self._applying, "node", self._node) == self._node)

    def is_cut_off(self) -> bool:
        return self.seconds_behind() >= _PATIENCE_SECONDS[False]

    def catch_up(self) -> None:
        if not self.is_cut_off():
            with suppress(Unavailable):
                self._look()

    def seconds_behind(self) -> float:
        """Since this copy was last known to have every change."""
        return time.monotonic() - self._answered_at

    def close(self) -> None:
        self._closed.set()
        self._rung.set()
        if self._thread.is_alive():
            self._thread.join()

    def _new_key(self, change: object) -> str:
        return f"{type(change).__name__}.{self._node}.{next(self._numbers)}"

    def _pieces(self, change: Any) -> list[bytes]:
        """A change that consists of `rows` can be cut."""
        if len(value := pack(type(change), change)) <= self.log.most_bytes:
            return [value]
        if (half := len(rows := getattr(change, "rows", ())) // 2) == 0:
            raise TooLong(f"it is larger than the {self.log.most_bytes >> 10} KiB that NATS takes")
        return [
            value for part in (rows[:half], rows[half:]) for value in self._pieces(replace(change, rows=part))
        ]

    def _see_through(self, key: str, value: bytes, patience: float) -> None:
        deadline = self._answered_at + patience
        while True:
            try:
                self._read_on(self.log.put(key, value, once=True))
                if key in self._awaited:
                    # The bucket is not the one that this copy has followed.
                    self._look()
                if key in self._awaited:
                    raise Unavailable("NATS has lost the change")
                return
            except Unavailable as error:
                if key not in self._awaited:
                    return
                if time.monotonic() > deadline or self._closed.wait(RETRY_SECONDS):
                    raise Unavailable(f"{error}. If NATS took the change, it will yet hold") from None

    def _ring(self, revision: int) -> None:
        self._rung_for = max(self._rung_for, revision)
        self._rung.set()

    def _follow(self) -> None:
        """The bell makes it quick. Looking for itself makes it sure."""
        trouble = ""
        while not self._closed.is_set():
            is_rung = self._rung.wait(_LOOK_SECONDS)
            self._rung.clear()
            try:
                if is_rung:
                    self._read_on(self._rung_for)
                if self.seconds_behind() >= _LOOK_SECONDS:
                    self._look()
                    trouble = ""
            except Exception as error:
                if not trouble and not self._closed.is_set():
                    is_bug = not isinstance(error, Unavailable)
                    logger.warning("This node hears of no new orders: %s.", error, exc_info=is_bug)
                trouble = str(error)

    def _look(self) -> None:
        asked_at, had = time.monotonic(), (self._bucket, *self._place)
        extent = self.log.extent()
        is_stranger = self._is_stranger(extent, *had)
        with self._reading:
            # Unless another thread has just seen to it.
            if is_stranger and self._bucket == had[0] and self._place[0] >= had[1]:
                self._hand_over()
                self._start_over(extent.identity)
                extent = self.log.extent()
        self._read(extent.last)
        if not self._is_whole:
            with self.file.held() as db, db:
                db.execute("UPDATE cluster_place SET is_whole = TRUE")
            self._is_whole = True
        self._answered_at = asked_at

    def _is_stranger(self, extent: Extent, bucket: str | None, revision: int, key: str) -> bool:
        """Whether it is another bucket, or has lost its end, as when NATS is restored from a backup."""
        if extent.identity != bucket or extent.last < revision:
            return True
        found = next(self.log.read(revision - 1, revision), None) if revision else None
        return found is not None and found.revision == revision and found.key != key

    def _start_over(self, bucket: str) -> None:
        """Orders stay, so that they hold meanwhile. What is numbered comes back in the bucket's order."""
        with self.file.held() as db, db:
            for table in ("audit", "policies", "cluster_place"):
                db.execute(f"DELETE FROM {table}")
            db.execute("INSERT INTO cluster_place VALUES (?, 0, '', FALSE, TRUE)", (bucket,))
        self._bucket, self._place, self._is_whole, self._rung_for = bucket, (0, ""), False, 0

    def _read_on(self, until: int) -> None:
        if self.seconds_behind() > _DOUBT_SECONDS:
            self._look()
        self._read(until)

    def _read(self, until: int) -> None:
        if until > self._place[0]:
            with self._reading:
                for entry in self.log.read(self._place[0], until):
                    self._apply(entry)

    def _apply(self, entry: Entry) -> None:
        kind, _, rest = entry.key.partition(".")
        self._applying.node = rest.partition(".")[0]
        try:
            with self.file.held() as db:
                with db:
                    sequel = self._handle(db, kind, entry)
                    db.execute("UPDATE cluster_place SET revision = ?, key = ?", (entry.revision, entry.key))
                self._place = entry.revision, entry.key
                if sequel:
                    sequel()
        finally:
            del self._applying.node
        self._awaited.discard(entry.key)

    def _handle(self, db: sqlite3.Connection, kind: str, entry: Entry) -> Sequel:
        try:
            (shape,) = (one for one in self._handlers if one.__name__ == kind)
            return self._handlers[shape](db, unpack(shape, entry.value))
        except ValueError:
            # Stopping here would cut this node off from every later order.
            logger.error(
                "A change (%s) is passed over, as a newer Loopstop wrote it. Upgrade this node.", kind
            )
            db.rollback()
            db.execute("UPDATE cluster_place SET is_sound = FALSE")
            return None

    def _sync(self, how: str) -> None:
        with self.file.held() as db:
            db.execute(f"PRAGMA synchronous = {how}")
