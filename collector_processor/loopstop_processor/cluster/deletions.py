"""Deletion in a cluster. One node at a time purges the store, and every node forgets."""

import asyncio
import json
import secrets
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from loopstop_processor import audit
from loopstop_processor.cluster.leases import Leases
from loopstop_processor.cluster.packing import pack, unpack
from loopstop_processor.cluster.wire import Wire
from loopstop_processor.errors import Unavailable
from loopstop_processor.journal import Sequel
from loopstop_processor.order_book import OrderBook
from loopstop_processor.store.rows import now_ms
from loopstop_processor.upkeep.deletion_book import (
    DELETED_REASON,
    FROM_FINDINGS,
    UNCONFIRM,
    Deletion,
    DeletionBook,
    Due,
)
from loopstop_processor.upkeep.keeper import Holders, Keeper
from loopstop_processor.upkeep.retention import Retention
from loopstop_processor.upkeep.selection import Selection, Whose

_LEASE = "deletions"
_ANSWER_SECONDS = 20.0
_LEADS_MS = (500, 4000)
_NAMES_AT_ONCE = 200

Chore = Literal["cut off", "flush", "forget", "forget history", "empty log"]


@dataclass(frozen=True)
class DeletionNames:
    id: str
    rows: list[str]


@dataclass(frozen=True)
class DeletionAsked:
    id: str
    at: datetime
    whose: Whose
    author: str
    reason: str
    sessions: int
    spans: int
    until_ms: int


@dataclass(frozen=True)
class Reworded:
    # Orders' ids.
    rows: list[str]


@dataclass(frozen=True)
class Unconfirmed:
    until: str
    # Sessions' names.
    rows: list[str]


@dataclass(frozen=True)
class DeletionProgressed:
    id: str
    # None when only the earlier states of rows are left to remove.
    done_at: datetime | None


class SharedDeletionBook(DeletionBook):
    """Names travel apart from the rest, so that the journal can drop them and keep the record."""

    def __init__(self, orders: OrderBook) -> None:
        super().__init__(orders)
        self.on_asked: Callable[[], None] = lambda: None
        self.empty_logs: Callable[[], None] = lambda: None
        with self._file.held() as db:
            db.execute(
                "CREATE TABLE IF NOT EXISTS cluster_deleting (id TEXT, name TEXT, PRIMARY KEY (id, name))"
            )
        self._journal = orders.journal
        self._journal.handle(DeletionNames, _on_names)
        self._journal.handle(DeletionAsked, self._on_asked)
        self._journal.handle(Reworded, self._on_reworded)
        self._journal.handle(Unconfirmed, _on_unconfirmed)
        self._journal.handle(DeletionProgressed, _on_progressed)

    def enter(self, whose: Whose, found: Selection, until_ms: int, author: str, reason: str) -> str:
        deletion_id, extent = secrets.token_hex(8), found.extent
        whose = Whose(session=whose.session, user=whose.user)
        self._journal.commit(DeletionNames(deletion_id, found.names))
        self._journal.commit(
            DeletionAsked(
                deletion_id, datetime.now(UTC), whose, author, reason, extent.sessions, extent.spans, until_ms
            )
        )
        return deletion_id

    def one(self, deletion_id: str) -> Deletion | None:
        if not (found := super().one(deletion_id)):
            self._journal.catch_up()
        return found or super().one(deletion_id)

    def finish(self, due: Due) -> None:
        until = datetime.fromtimestamp((due.until_ms + 1) / 1000, UTC).isoformat()
        for start in range(0, len(due.names), _NAMES_AT_ONCE):
            names = due.names[start : start + _NAMES_AT_ONCE]
            with self._file.held() as db:
                found = db.execute(
                    f"SELECT id FROM orders {FROM_FINDINGS}", {"names": json.dumps(names), "until": until}
                )
                order_ids = [order_id for (order_id,) in found]
            self._journal.commit(Reworded(order_ids))
            self._journal.commit(Unconfirmed(until, names))
        if due.names:
            self._journal.commit(DeletionProgressed(due.id, None))
        self.empty_logs()
        self._journal.commit(DeletionProgressed(due.id, datetime.now(UTC)))

    def _on_asked(self, db: sqlite3.Connection, asked: DeletionAsked) -> Sequel:
        names = json.dumps(
            [name for (name,) in db.execute("SELECT name FROM cluster_deleting WHERE id = ?", (asked.id,))]
        )
        db.execute("DELETE FROM cluster_deleting WHERE id = ?", (asked.id,))
        who = (asked.whose.session, asked.whose.user, asked.author, asked.reason)
        row = (asked.id, asked.at.isoformat(), *who, asked.sessions, asked.spans, asked.until_ms, names)
        if not db.execute(
            "INSERT OR IGNORE INTO deletions VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, ?, ?)", row
        ).rowcount:
            return None
        detail = f"{asked.whose} (sessions: {asked.sessions}, spans: {asked.spans})"
        audit.write(db, "delete", asked.author, asked.reason, detail=detail, at=asked.at)
        return self.on_asked

    def _on_reworded(self, db: sqlite3.Connection, reworded: Reworded) -> Sequel:
        statement = "UPDATE orders SET body = json_set(body, '$.reason', ?) WHERE id = ?"
        db.executemany(statement, [(DELETED_REASON, order_id) for order_id in reworded.rows])
        return lambda: self._orders.reword(set(reworded.rows), DELETED_REASON)


class SharedKeeper(Keeper):
    def __init__(
        self, holders: Holders, wanted: Retention | None, book: SharedDeletionBook, wire: Wire, leases: Leases
    ) -> None:
        """Raises CannotStart."""
        self._wire, self._leases, self._holders = wire, leases, holders
        book.empty_logs = lambda: self._everywhere("empty log")
        super().__init__(holders, wanted, book)
        book.on_asked = self._asked.set
        self._asked.set()
        wire.answer("chore", lambda asked: asyncio.to_thread(self._do, asked))

    def _cut_off(self, names: set[str], not_before_ms: int) -> int:
        """All nodes must part with the old chunks at one time, or a later span could rely on one."""
        for lead_ms in _LEADS_MS:
            until_ms = max(now_ms() + lead_ms, not_before_ms)
            try:
                self._everywhere("cut off", names, until_ms)
                break
            except Unavailable:
                if lead_ms == _LEADS_MS[-1]:
                    raise
        self._pause(min(lead_ms, max(0, until_ms + 1 - now_ms())) / 1000)
        return until_ms

    def _flush(self) -> None:
        self._everywhere("flush")

    def _forget(self, names: set[str]) -> None:
        self._everywhere("forget", names)

    def _forget_history(self, names: set[str]) -> None:
        self._everywhere("forget history", names)

    def _delete_all(self) -> None:
        while self._book.next_due():
            if self._leases.holder(_LEASE) in (None, self._leases.node) and self._leases.acquire(_LEASE):
                try:
                    self._holders.orders.journal.catch_up()
                    super()._delete_all()
                finally:
                    self._leases.release(_LEASE)
            self._pause()

    def _everywhere(self, chore: Chore, names: set[str] | None = None, until_ms: int = 0) -> None:
        """Raises Unavailable. A node that is dead holds this up until it is struck off."""
        nodes = {*self._leases.members(), self._wire.node}
        asked = pack(tuple[Chore, set[str], int], (chore, names or set(), until_ms))
        answers = self._wire.connection.call(
            self._wire.ask("chore", asked, nodes, _ANSWER_SECONDS), 2 * _ANSWER_SECONDS
        )
        for node in nodes:
            if trouble := answers.get(node, b"a node has not answered"):
                raise Unavailable(trouble.decode())

    def _do(self, asked: bytes) -> bytes:
        """Returns what went wrong."""
        chore, names, until_ms = unpack(tuple[Chore, set[str], int], asked)
        try:
            if chore == "cut off" and super()._cut_off(names, until_ms) > until_ms:
                return b"a node is too busy, or its clock is ahead"
            if chore == "flush":
                super()._flush()
            if chore == "forget":
                super()._forget(names)
            if chore == "forget history":
                super()._forget_history(names)
            if chore == "empty log":
                self._holders.orders.journal.catch_up()
                if (due := self._book.next_due()) and due.names:
                    return b"a node has yet to hear of it"
                if not self._holders.orders.file.empty_log():
                    return b"another program is reading a node's file of orders"
        except Unavailable as error:
            return str(error).encode()
        return b""


def _on_names(db: sqlite3.Connection, names: DeletionNames) -> None:
    db.executemany(
        "INSERT OR IGNORE INTO cluster_deleting VALUES (?, ?)", [(names.id, name) for name in names.rows]
    )


def _on_unconfirmed(db: sqlite3.Connection, gone: Unconfirmed) -> None:
    db.execute(UNCONFIRM, {"names": json.dumps(gone.rows), "until": gone.until})


def _on_progressed(db: sqlite3.Connection, progress: DeletionProgressed) -> None:
    done_at = progress.done_at and progress.done_at.isoformat()
    db.execute(
        "UPDATE deletions SET names = '[]', done_at = coalesce(done_at, ?) WHERE id = ?",
        (done_at, progress.id),
    )
