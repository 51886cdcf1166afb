"""Writing orders and releases to the control file, or keeping them until it has room."""

import logging
import sqlite3
from collections import deque
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple

from loopstop_detection.orders import Order
from loopstop_processor import audit
from loopstop_processor.errors import Unavailable

logger = logging.getLogger("loopstop.orders")

MOST_UNSAVED = 100_000
_CHANGES_AT_ONCE = 500


class Entry(NamedTuple):
    order: Order
    released_at: datetime | None = None
    is_saved: bool = True


class _Change(NamedTuple):
    entry: Entry
    action: str
    author: str
    reason: str


class OrderLog:
    """A runaway fleet can fill the disk, and must be stopped all the same. Use it with the file held."""

    def __init__(self) -> None:
        self._changes: deque[_Change] = deque()
        self._unsaved: dict[str, Entry] = {}

    @property
    def backlog(self) -> int:
        """Any thread may ask, at any time."""
        return len(self._changes)

    def find(self, db: sqlite3.Connection, order_id: str) -> Entry | None:
        if order_id in self._unsaved:
            return self._unsaved[order_id]
        row = db.execute("SELECT body, released_at FROM orders WHERE id = ?", (order_id,)).fetchone()
        if row is None:
            return None
        released_at = datetime.fromisoformat(row["released_at"]) if row["released_at"] else None
        return Entry(Order.model_validate_json(row["body"]), released_at)

    def enter(self, db: sqlite3.Connection, order: Order) -> None:
        self._add(db, _Change(Entry(order, None, False), order.effect, order.author, order.reason))

    def release(self, db: sqlite3.Connection, order: Order, author: str, reason: str) -> None:
        action = "approve" if order.effect == "pause" else "release"
        self._add(db, _Change(Entry(order, datetime.now(UTC), False), action, author, reason))

    def catch_up(self, db: sqlite3.Connection) -> None:
        """Save some of what could not be saved before."""
        if self._changes and self._save(db) is None and not self._changes:
            logger.warning("Orders are being saved again.")

    def _add(self, db: sqlite3.Connection, change: _Change) -> None:
        if len(self._changes) >= MOST_UNSAVED:
            raise Unavailable(f"{MOST_UNSAVED:,} orders and releases are waiting for room on the disk")
        self._changes.append(change)
        self._unsaved[change.entry.order.id] = change.entry
        if len(self._changes) == 1 and (error := self._save(db)):
            logger.error("Orders cannot be saved. They hold, but a restart would lose them: %s", error)

    def _save(self, db: sqlite3.Connection) -> sqlite3.Error | None:
        changes = list(islice(self._changes, _CHANGES_AT_ONCE))
        try:
            with db:
                for change in changes:
                    _write(db, change)
        except sqlite3.DatabaseError as error:
            return error
        for _ in changes:
            entry = self._changes.popleft().entry
            if self._unsaved[entry.order.id] is entry:
                del self._unsaved[entry.order.id]
        return None


def _write(db: sqlite3.Connection, change: _Change) -> None:
    order, released_at, _ = change.entry
    if released_at:
        db.execute("UPDATE orders SET released_at = ? WHERE id = ?", (released_at.isoformat(), order.id))
    else:
        row = (order.id, order.match.session, order.model_dump_json())
        db.execute("INSERT INTO orders VALUES (?, ?, ?, NULL)", row)
    audit.write(db, change.action, change.author, change.reason, order.id, at=released_at or order.created_at)
