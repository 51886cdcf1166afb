"""Where orders live. Every change is on disk before anyone is told of it, unless the disk is full."""

import json
import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field, TypeAdapter

from loopstop_detection.findings import Action, Finding
from loopstop_detection.matches import Match, Subject
from loopstop_detection.orders import DETECTOR_ORDER_SECONDS, Effect, Order, StandingOrders, pause_for
from loopstop_detection.presence import Acknowledgement
from loopstop_processor.control_file import ControlFile
from loopstop_processor.order_log import OrderLog

# The change, the order, and who made the change.
Listener = Callable[[Literal["order", "release"], Order, str], None]

# A host that keeps starting work under a standing order is refused, and says so, without end.
MOST_REFUSALS = 10_000
_SWEEP_SECONDS = 60
# An order waits for the file while these are written.
_ROWS_AT_ONCE = 500


class Acknowledged(Acknowledgement):
    at: AwareDatetime


class Outstanding(BaseModel):
    """The server's own note of work that had not answered. It is kept among the acknowledgements."""

    state: Literal["unconfirmed", "not_stoppable"]
    process: str
    service: str
    session: str


_ACKNOWLEDGED = TypeAdapter(list[Acknowledged])
_OUTSTANDING = TypeAdapter(list[Outstanding])
_ACKNOWLEDGED_AS_JSON = """
    SELECT json_group_array(json_object(
        'order', order_id, 'state', state, 'process', process, 'service', service, 'session', session,
        'at', at, 'clock_ns', clock_ns
    )) FROM (
        SELECT * FROM acknowledgements
        WHERE order_id = ? AND (state IN ('unconfirmed', 'not_stoppable')) = ? ORDER BY rowid
    )
"""
_MAY_STAND = """
    SELECT body FROM orders WHERE released_at IS NULL
    AND coalesce(julianday(json_extract(body, '$.expires_at')) > julianday(?, '-1 minute'), TRUE)
    ORDER BY rowid
"""
# The last column says whether a row is wanted even if the order has not reached that work before.
_KEEP = """
    INSERT OR IGNORE INTO acknowledgements
    SELECT column1, column2, column3, column4, column5, column6, column7 FROM (VALUES {rows})
    WHERE EXISTS (SELECT 1 FROM orders WHERE id = column1) AND (column8 OR EXISTS (
        SELECT 1 FROM acknowledgements
        WHERE order_id = column1 AND state = 'received' AND process = column3 AND session = column5
    ))
"""


class OrderRecord(Order):
    state: Literal["standing", "released", "expired"]
    released_at: AwareDatetime | None
    is_saved: bool = Field(True, description="False while the disk is full, when a restart would lose it.")
    acknowledgements: list[Acknowledged] = Field(description="`received` confirms no stop.")
    outstanding: list[Outstanding] = Field([], description="What had not answered a second after the order.")


class OrderBook:
    """Safe to share between threads. Reading the standing orders never waits for the disk."""

    def __init__(self, file: ControlFile) -> None:
        self.file = file
        self.log = OrderLog()
        self._memory_lock = threading.Lock()
        self._standing = StandingOrders()
        self._listeners: list[Listener] = []
        self._swept_at = _now()
        with file.held() as db:
            for row in db.execute(_MAY_STAND, (_now().isoformat(),)):
                if (order := Order.model_validate_json(row["body"])).stands(_now()):
                    self._standing.add(order)

    def listen(self, listener: Listener) -> None:
        """Hear of each change, in order, on the thread that made it."""
        self._listeners.append(listener)

    def standing(self) -> list[Order]:
        with self._memory_lock:
            return self._standing.current(_now())

    def stands(self, order: Order) -> bool:
        with self._memory_lock:
            return order.id in self._standing and order.stands(_now())

    def order(self, order_id: str) -> Order | None:
        with self.file.held() as db:
            entry = self.log.find(db, order_id)
        return entry.order if entry else None

    def reaching(self, subject: Subject) -> list[Order]:
        with self._memory_lock:
            return self._standing.reaching(subject, _now())

    def holding(self, subject: Subject) -> list[Order]:
        with self._memory_lock:
            return self._standing.holding(subject, _now())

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
        detector: str | None = None,
        waits_seconds: float | None = None,
        token: str | None = None,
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
            waits_until=None if waits_seconds is None else now + timedelta(seconds=waits_seconds),
            finding=finding.id if finding else None,
            detector=finding.detector if finding else detector,
            runs=finding.runs if finding else (),
            token=token,
        )
        self._enter(order)
        return order

    def enforce(self, session: str, finding: Finding, token: str = "") -> None:
        """Order a stop to the runs of a finding, unless a detector's order on each already stands."""
        if finding.action is Action.PAUSE:
            self._enter(pause_for(session, finding, token, _now()))
            return
        subjects = (Subject(session, run, token=token) for run in finding.runs or ["any other"])
        if not all(any(order.finding for order in self.reaching(subject)) for subject in subjects):
            match, author = Match(session=session), f"detector:{finding.detector}"
            self.issue(match, finding.message, author, DETECTOR_ORDER_SECONDS, finding, token=token or None)

    def release(self, order_id: str, author: str, reason: str = "") -> None:
        """Lift an order, which for a pause is to approve it. Doing so again changes nothing."""
        with self.file.held() as db:
            if (entry := self.log.find(db, order_id)) is None or entry.released_at:
                return
            self.log.release(db, entry.order, author, reason)
            with self._memory_lock:
                self._standing.remove(order_id)
            self._tell("release", entry.order, author)

    def catch_up(self) -> None:
        """Save what the disk had no room for, if it has now."""
        if self.log.backlog:
            with self.file.held() as db:
                self.log.catch_up(db)

    def reword(self, order_ids: set[str], reason: str) -> None:
        """Those of these orders that stand take the reason that the file has been given for them."""
        with self._memory_lock:
            for order in self._standing.current(_now()):
                if order.id in order_ids:
                    self._standing.add(order.model_copy(update={"reason": reason}))

    def acknowledge(self, heard: Sequence[Acknowledgement]) -> None:
        """Takes a few thousand at most. Past `MOST_REFUSALS`, only those of work that was under way count."""
        at, full = _now().isoformat(), self._full({one.order for one in heard if one.state == "stopped"})
        reached = {(one.order, one.process, one.session) for one in heard if one.state == "received"}

        def is_wanted(one: Acknowledgement) -> bool:
            is_spare = one.state == "stopped" and one.order in full
            return not is_spare or (one.order, one.process, one.session) in reached

        self._keep(
            [(a.order, a.state, a.process, a.service, a.session, at, a.clock_ns, is_wanted(a)) for a in heard]
        )

    def note_outstanding(self, order_id: str, work: Sequence[Outstanding]) -> None:
        at = _now().isoformat()
        rows = [(order_id, one.state, one.process, one.service, one.session, at, 0, True) for one in work]
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            self._keep(rows[start : start + _ROWS_AT_ONCE])

    def records(self, order_ids: Iterable[str]) -> list[OrderRecord]:
        return [record for order_id in order_ids if (record := self._record(order_id))]

    def concerning(self, session_names: Iterable[str]) -> list[OrderRecord]:
        """Every order, standing or not, that named one of these sessions or reached it."""
        query = (
            "SELECT id FROM orders WHERE session = :name "
            "UNION SELECT order_id FROM acknowledgements WHERE session = :name"
        )
        with self.file.held() as db:
            ids = {row[0] for name in session_names for row in db.execute(query, {"name": name})}
        return sorted(self.records(ids), key=lambda record: record.created_at)

    def _full(self, order_ids: set[str]) -> set[str]:
        query = (
            "SELECT json_group_array(value) FROM json_each(?) WHERE EXISTS (SELECT 1 FROM acknowledgements "
            "WHERE order_id = value AND state = 'stopped' LIMIT 1 OFFSET ?)"
        )
        with self.file.held() as db:
            (full,) = db.execute(query, (json.dumps(list(order_ids)), MOST_REFUSALS - 1)).fetchone()
        return set(json.loads(full))

    def _keep(self, rows: Sequence[tuple[object, ...]]) -> None:
        # One statement, as in reading them: between rows, other threads would run while the file is held.
        statement = _KEEP.format(rows=", ".join(["(?, ?, ?, ?, ?, ?, ?, ?)"] * len(rows)))
        if rows:
            with self.file.held() as db, db:
                db.execute(statement, [value for row in rows for value in row])

    def _enter(self, order: Order) -> None:
        """A pause that has been given before is not given again, so an approval holds."""
        with self.file.held() as db:
            if self.log.find(db, order.id):
                return
            self.log.enter(db, order)
            with self._memory_lock:
                self._standing.add(order)
            self._tell("order", order, order.author)
        # Listing the orders drops those that have expired, and nobody else may ever list them.
        if (order.created_at - self._swept_at).total_seconds() > _SWEEP_SECONDS:
            self._swept_at = order.created_at
            self.standing()

    def _record(self, order_id: str) -> OrderRecord | None:
        # The file is held for the reading alone, so that a long list keeps no new order waiting.
        with self.file.held() as db:
            entry = self.log.find(db, order_id)
            (heard,) = db.execute(_ACKNOWLEDGED_AS_JSON, (order_id, False)).fetchone()
            (outstanding,) = db.execute(_ACKNOWLEDGED_AS_JSON, (order_id, True)).fetchone()
        if entry is None:
            return None
        order = entry.order
        return OrderRecord(
            **dict(order),
            state="released" if entry.released_at else "standing" if order.stands(_now()) else "expired",
            released_at=entry.released_at,
            is_saved=entry.is_saved,
            acknowledgements=_ACKNOWLEDGED.validate_json(heard),
            outstanding=_OUTSTANDING.validate_json(outstanding),
        )

    def _tell(self, change: Literal["order", "release"], order: Order, author: str) -> None:
        for listener in self._listeners:
            listener(change, order, author)


def _now() -> datetime:
    return datetime.now(UTC)
