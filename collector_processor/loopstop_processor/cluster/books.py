"""What the books of orders and policies need more, when several nodes write in them."""

import logging
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from loopstop_detection.orders import Order
from loopstop_detection.policy import parse_policy
from loopstop_detection.text import digest
from loopstop_processor import audit
from loopstop_processor.cluster.journal import SharedJournal, TooLong
from loopstop_processor.journal import Sequel
from loopstop_processor.order_book import Heard, Issued, OrderBook
from loopstop_processor.policy_book import PolicyBook, PolicyVersion

logger = logging.getLogger("loopstop.cluster")

_ROWS_AT_ONCE = 500
_TABLES = """
    CREATE TABLE IF NOT EXISTS cluster_causes (cause TEXT PRIMARY KEY, order_id TEXT NOT NULL);
    CREATE INDEX IF NOT EXISTS audit_by_time ON audit (at);
"""
_FOR_CAUSE = "SELECT body, released_at FROM cluster_causes JOIN orders ON id = order_id WHERE cause = ?"
_AUDIT_ONCE = """
    INSERT INTO audit SELECT :0, :1, :2, :3, :4, :5
    WHERE NOT EXISTS (SELECT 1 FROM audit WHERE at = :0 AND action = :1 AND order_id = :2)
"""


@dataclass(frozen=True)
class Released:
    order_id: str
    author: str
    reason: str
    at: datetime


@dataclass(frozen=True)
class EarlierOrders:
    # Each with the time of its release.
    rows: list[tuple[Order, str | None]]


@dataclass(frozen=True)
class EarlierAudit:
    rows: list[tuple[str, str, str, str, str, str]]


@dataclass(frozen=True)
class EarlierPolicies:
    versions: list[PolicyVersion]


class SharedOrderBook(OrderBook):
    """Of the orders that several nodes give for one finding, breaker or budget, the first is kept."""

    def __init__(self, journal: SharedJournal) -> None:
        super().__init__(journal.file, journal)
        self._shared = journal
        with self.file.held() as db:
            db.executescript(_TABLES)
        journal.handle(Issued, self._on_issued)
        journal.handle(Released, self._on_released)
        journal.handle(EarlierOrders, self._on_earlier_orders)
        journal.handle(EarlierAudit, _on_earlier_audit)

    def order(self, order_id: str) -> Order | None:
        if order := super().order(order_id):
            return order
        # Another node may have given it a moment ago.
        self.journal.catch_up()
        return super().order(order_id)

    def release(self, order_id: str, author: str, reason: str = "") -> None:
        self.journal.commit(Released(order_id, author, reason, datetime.now(UTC)))

    def hand_over(self) -> None:
        """Give the cluster what this file holds. Doing so twice changes nothing. Raises Unavailable."""
        for rows in self._pages("orders", "body, released_at"):
            self._shared.write(EarlierOrders([(Order.model_validate_json(body), at) for body, at in rows]))
        for rows in self._pages("acknowledgements", "*, TRUE"):
            self._shared.write(Heard([(*row,) for row in rows]))
        for rows in self._pages("audit", "*"):
            self._shared.write(EarlierAudit([(*row,) for row in rows]))

    def _pages(self, table: str, columns: str) -> Iterator[list[sqlite3.Row]]:
        query = f"SELECT {columns} FROM {table} WHERE rowid > ? AND rowid <= ? ORDER BY rowid"
        with self.file.held() as db:
            (last,) = db.execute(f"SELECT coalesce(max(rowid), 0) FROM {table}").fetchone()
        for start in range(0, last, _ROWS_AT_ONCE):
            with self.file.held() as db:
                rows = db.execute(query, (start, start + _ROWS_AT_ONCE)).fetchall()
            if rows:
                yield rows

    def _enter(self, issued: Issued) -> Order:
        order = super()._enter(issued)
        with self.file.held() as db:
            kept = db.execute(_FOR_CAUSE, (_cause(order),)).fetchone()
        return Order.model_validate_json(kept["body"]) if kept else order

    def _give(self, issued: Issued) -> None:
        self.journal.commit(issued, patient=issued.order.finding is not None)

    def _on_issued(self, db: sqlite3.Connection, issued: Issued) -> Sequel:
        order = issued.order
        if order.detector is not None:
            if (kept := db.execute(_FOR_CAUSE, (_cause(order),)).fetchone()) and not kept["released_at"]:
                rival = Order.model_validate_json(kept["body"])
                if rival.id != issued.replaces and rival.stands(order.created_at):
                    return None
            db.execute("INSERT OR REPLACE INTO cluster_causes VALUES (?, ?)", (_cause(order), order.id))
        row = (order.id, order.match.session, order.model_dump_json())
        # A pause that has been given before is not given again, so an approval holds.
        if not db.execute("INSERT OR IGNORE INTO orders VALUES (?, ?, ?, NULL)", row).rowcount:
            return None
        audit.write(db, order.effect, order.author, order.reason, order.id, at=order.created_at)
        return lambda: self._take_up("order", order, order.author)

    def _on_released(self, db: sqlite3.Connection, lifted: Released) -> Sequel:
        if (entry := self.log.find(db, lifted.order_id)) is None or entry.released_at:
            return None
        order = entry.order
        db.execute("UPDATE orders SET released_at = ? WHERE id = ?", (lifted.at.isoformat(), order.id))
        action = "approve" if order.effect == "pause" else "release"
        audit.write(db, action, lifted.author, lifted.reason, order.id, at=lifted.at)
        return lambda: self._take_up("release", order, lifted.author)

    def _on_earlier_orders(self, db: sqlite3.Connection, earlier: EarlierOrders) -> Sequel:
        given, lifted = [], []
        for order, released_at in earlier.rows:
            row = (order.id, order.match.session, order.model_dump_json(), released_at)
            if db.execute("INSERT OR IGNORE INTO orders VALUES (?, ?, ?, ?)", row).rowcount:
                given += [order] if not released_at and order.stands(datetime.now(UTC)) else []
            elif released_at:
                release = "UPDATE orders SET released_at = ? WHERE id = ? AND released_at IS NULL"
                lifted += [order] * db.execute(release, (released_at, order.id)).rowcount

        def tell() -> None:
            for order in given:
                self._take_up("order", order, order.author)
            for order in lifted:
                self._take_up("release", order, order.author)

        return tell


class SharedPolicyBook(PolicyBook):
    def __init__(self, journal: SharedJournal) -> None:
        super().__init__(journal.file, journal)
        self._shared = journal
        journal.handle(EarlierPolicies, self._on_earlier)

    def hand_over(self) -> None:
        """As many of the latest versions as fit in one change, so that no old one is in force meanwhile."""
        versions = self.versions(1000)
        while versions:
            try:
                self._shared.write(EarlierPolicies(versions))
                return
            except TooLong:
                versions = versions[: len(versions) // 2]

    def _on_earlier(self, db: sqlite3.Connection, earlier: EarlierPolicies) -> Sequel:
        latest = earlier.versions[0]
        kept = db.execute("SELECT version, text FROM policies ORDER BY version DESC LIMIT 1").fetchone()
        if kept and (kept["version"] > 1 or latest.version == 1):
            if self._shared.is_own() and kept["text"] != latest.text:
                logger.warning("The cluster has a policy already, which takes the place of this node's.")
            return None
        policy = parse_policy(latest.text.encode())
        db.execute("DELETE FROM policies")
        db.executemany(
            "INSERT INTO policies VALUES (:version, :at, :source, :author, :reason, :hash, :changes, :text)",
            [version.model_dump(mode="json") for version in earlier.versions],
        )
        return lambda: self._take_up(policy, latest)


def _on_earlier_audit(db: sqlite3.Connection, earlier: EarlierAudit) -> None:
    db.executemany(
        _AUDIT_ONCE, [{str(place): value for place, value in enumerate(row)} for row in earlier.rows]
    )


def _cause(order: Order) -> str:
    parts = (order.detector, order.finding, order.token, order.match.model_dump_json())
    return f"{digest(*(part or '' for part in parts)):016x}"
