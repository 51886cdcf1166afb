"""Where orders live. Every change is on disk, in SQLite, before anyone is told of it."""

import secrets
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from loopstop_detection.findings import Finding
from loopstop_detection.orders import Acknowledgement, Effect, Match, Order, StandingOrders, Subject
from loopstop_processor.errors import CannotStart, Unavailable

# Long enough to reach an agent that is in a slow call, or has to reconnect first.
DETECTOR_ORDER_SECONDS = 3600

# Append only: a file's `user_version` says how many of these it has had.
_MIGRATIONS = (
    """
    CREATE TABLE orders (id TEXT PRIMARY KEY, session TEXT, body TEXT NOT NULL, released_at TEXT);
    CREATE INDEX orders_by_session ON orders (session);
    CREATE TABLE acknowledgements (
        order_id TEXT NOT NULL, state TEXT NOT NULL, process TEXT NOT NULL, service TEXT NOT NULL,
        session TEXT NOT NULL, at TEXT NOT NULL, PRIMARY KEY (order_id, state, process, session)
    );
    CREATE INDEX acknowledgements_by_session ON acknowledgements (session);
    CREATE TABLE audit (
        at TEXT NOT NULL, action TEXT NOT NULL, order_id TEXT NOT NULL, author TEXT NOT NULL,
        reason TEXT NOT NULL
    );
    """,
)

# The change, the order, and who made the change.
Listener = Callable[[Literal["order", "release"], Order, str], None]


class Acknowledged(Acknowledgement):
    at: AwareDatetime


class OrderRecord(Order):
    state: Literal["standing", "released", "expired"]
    released_at: AwareDatetime | None
    acknowledgements: list[Acknowledged] = Field(description="Only `stopped` confirms a stop.")


class AuditEntry(BaseModel):
    number: int
    at: AwareDatetime
    action: str = Field(description="`kill`, `exempt` or `release`.")
    author: str
    reason: str
    order: Order


class OrderBook:
    """Safe to share between threads. Reading the standing orders never waits for the disk."""

    def __init__(self, path: Path) -> None:
        self._disk_lock = threading.Lock()
        self._memory_lock = threading.Lock()
        self._standing = StandingOrders()
        self._listeners: list[Listener] = []
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            self._migrate(path)
            for row in self._db.execute("SELECT body FROM orders WHERE released_at IS NULL ORDER BY rowid"):
                if (order := Order.model_validate_json(row["body"])).stands(_now()):
                    self._standing.add(order)
        except sqlite3.Error as error:
            raise CannotStart(f"cannot open the orders in {path}: {error}") from None

    def listen(self, listener: Listener) -> None:
        """Hear of each change, in order, on the thread that made it."""
        self._listeners.append(listener)

    def standing(self) -> list[Order]:
        with self._memory_lock:
            return self._standing.current(_now())

    def reaching(self, subject: Subject) -> list[Order]:
        with self._memory_lock:
            return self._standing.reaching(subject, _now())

    def spares(self, subject: Subject) -> bool:
        with self._memory_lock:
            return self._standing.spares(subject, _now())

    def issue(
        self,
        match: Match,
        reason: str,
        author: str,
        seconds: float | None,
        finding: Finding | None = None,
        effect: Effect = "kill",
    ) -> Order:
        now = _now()
        order = Order(
            id=secrets.token_hex(8),
            effect=effect,
            match=match,
            reason=reason,
            author=author,
            created_at=now,
            expires_at=None if seconds is None else now + timedelta(seconds=seconds),
            finding=finding.id if finding else None,
            detector=finding.detector if finding else None,
            runs=finding.runs if finding else (),
        )
        with self._disk():
            with self._db:
                row = (order.id, match.session, order.model_dump_json())
                self._db.execute("INSERT INTO orders VALUES (?, ?, ?, NULL)", row)
                self._audit(effect, order.id, author, reason)
            with self._memory_lock:
                self._standing.add(order)
            self._tell("order", order, author)
        return order

    def enforce(self, session: str, finding: Finding) -> None:
        """Order a stop to the runs of a finding, unless a detector's order on each already stands."""
        subjects = (Subject(session=session, run=run) for run in finding.runs or ["any other"])
        if not all(any(order.finding for order in self.reaching(subject)) for subject in subjects):
            author = f"detector:{finding.detector}"
            self.issue(Match(session=session), finding.message, author, DETECTOR_ORDER_SECONDS, finding)

    def release(self, order_id: str, author: str, reason: str = "") -> OrderRecord | None:
        """Lift an order. Doing so again changes nothing. None if there is no such order."""
        with self._disk():
            with self._db:
                changed = self._db.execute(
                    "UPDATE orders SET released_at = ? WHERE id = ? AND released_at IS NULL",
                    (_now().isoformat(), order_id),
                ).rowcount
                if changed:
                    self._audit("release", order_id, author, reason)
            with self._memory_lock:
                self._standing.remove(order_id)
            record = self._record(order_id)
            if changed and record:
                self._tell("release", record, author)
            return record

    def acknowledge(self, acknowledgements: Iterable[Acknowledgement]) -> None:
        at = _now().isoformat()
        with self._disk(), self._db:
            self._db.executemany(
                "INSERT OR IGNORE INTO acknowledgements SELECT id, ?, ?, ?, ?, ? FROM orders WHERE id = ?",
                [(a.state, a.process, a.service, a.session, at, a.order) for a in acknowledgements],
            )

    def records(self, order_ids: Iterable[str]) -> list[OrderRecord]:
        with self._disk():
            return [record for order_id in order_ids if (record := self._record(order_id))]

    def concerning(self, session_names: Iterable[str]) -> list[OrderRecord]:
        """Every order, standing or not, that named one of these sessions or stopped it."""
        query = (
            "SELECT id FROM orders WHERE session = :name "
            "UNION SELECT order_id FROM acknowledgements WHERE session = :name"
        )
        with self._disk():
            ids = {row[0] for name in session_names for row in self._db.execute(query, {"name": name})}
        return sorted(self.records(ids), key=lambda record: record.created_at)

    def audit(self, limit: int, before: int | None) -> list[AuditEntry]:
        """The newest first."""
        query = (
            "SELECT audit.rowid AS number, at, action, author, reason, body FROM audit "
            "JOIN orders ON id = order_id WHERE :before IS NULL OR number < :before "
            "ORDER BY number DESC LIMIT :limit"
        )
        with self._disk():
            rows = self._db.execute(query, {"limit": limit, "before": before}).fetchall()
        return [
            AuditEntry.model_validate({**row, "order": Order.model_validate_json(row["body"])})
            for row in rows
        ]

    def close(self) -> None:
        with self._disk_lock:
            self._db.close()

    @contextmanager
    def _disk(self) -> Iterator[None]:
        with self._disk_lock:
            try:
                yield
            except sqlite3.OperationalError as error:
                raise Unavailable(f"the orders cannot be read or written: {error}") from error

    def _record(self, order_id: str) -> OrderRecord | None:
        row = self._db.execute("SELECT body, released_at FROM orders WHERE id = ?", (order_id,)).fetchone()
        if row is None:
            return None
        order = Order.model_validate_json(row["body"])
        heard = self._db.execute("SELECT * FROM acknowledgements WHERE order_id = ? ORDER BY at", (order_id,))
        return OrderRecord(
            **dict(order),
            state="released" if row["released_at"] else "standing" if order.stands(_now()) else "expired",
            released_at=row["released_at"],
            acknowledgements=[Acknowledged.model_validate({**one, "order": order_id}) for one in heard],
        )

    def _audit(self, action: str, order_id: str, author: str, reason: str) -> None:
        row = (_now().isoformat(), action, order_id, author, reason)
        self._db.execute("INSERT INTO audit VALUES (?, ?, ?, ?, ?)", row)

    def _tell(self, change: Literal["order", "release"], order: Order, author: str) -> None:
        for listener in self._listeners:
            listener(change, order, author)

    def _migrate(self, path: Path) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > len(_MIGRATIONS):
            raise CannotStart(
                f"{path} was written by a newer Loopstop (schema {version}); upgrade to open it"
            )
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        for number, script in enumerate(_MIGRATIONS[version:], start=version + 1):
            self._db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")


def _now() -> datetime:
    return datetime.now(UTC)
