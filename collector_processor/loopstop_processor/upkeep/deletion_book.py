"""Where deletions are kept until they are done, beside the orders, and what one removes from that file."""

import json
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import AwareDatetime, BaseModel, Field

from loopstop_processor import audit
from loopstop_processor.errors import Unavailable
from loopstop_processor.order_book import OrderBook
from loopstop_processor.upkeep.selection import Selection, Whose

DELETED_REASON = "a detector ordered this, and the data that says why has been deleted"
# An order waits for the file while these are worked on.
_NAMES_AT_ONCE = 200
_OF_THEM = "session IN (SELECT value FROM json_each(:names))"
FROM_FINDINGS = f"""
    WHERE {_OF_THEM} AND json_extract(body, '$.finding') IS NOT NULL
    AND julianday(json_extract(body, '$.created_at')) <= julianday(:until)
"""
_REWORD = f"UPDATE orders SET body = json_set(body, '$.reason', :reason) {FROM_FINDINGS}"
UNCONFIRM = f"DELETE FROM acknowledgements WHERE {_OF_THEM} AND julianday(at) <= julianday(:until)"
_RECORDS = "SELECT id, at, session, user, author, reason, sessions, spans, done_at FROM deletions"


class Deletion(BaseModel):
    id: str
    at: AwareDatetime
    session: str | None
    user: str | None
    author: str
    reason: str
    sessions: int
    spans: int
    done_at: AwareDatetime | None = Field(description="When the last of it had left the disk.")
    trouble: str = Field(default="", description="What keeps it from finishing. It is tried again.")


@dataclass(frozen=True)
class Due:
    id: str
    names: list[str]
    # What is received after this stays.
    until_ms: int


class DeletionBook:
    """Safe to share between threads. Everything here raises Unavailable if the file fails."""

    def __init__(self, orders: OrderBook) -> None:
        self._orders, self._file = orders, orders.file

    def enter(self, whose: Whose, found: Selection, until_ms: int, author: str, reason: str) -> str:
        deletion_id, sessions, spans = secrets.token_hex(8), found.extent.sessions, found.extent.spans
        row = (deletion_id, _now(), whose.session, whose.user, author, reason, sessions, spans)
        names = json.dumps(found.names)
        with self._file.held() as db, db:
            db.execute(
                "INSERT INTO deletions VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, ?, ?)", (*row, until_ms, names)
            )
            audit.write(
                db, "delete", author, reason, detail=f"{whose} (sessions: {sessions}, spans: {spans})"
            )
        return deletion_id

    def one(self, deletion_id: str) -> Deletion | None:
        with self._file.held() as db:
            row = db.execute(f"{_RECORDS} WHERE id = ?", (deletion_id,)).fetchone()
        return Deletion(**row) if row else None

    def latest(self, limit: int) -> list[Deletion]:
        with self._file.held() as db:
            rows = db.execute(f"{_RECORDS} ORDER BY rowid DESC LIMIT ?", (limit,)).fetchall()
        return [Deletion(**row) for row in rows]

    def next_due(self) -> Due | None:
        query = "SELECT id, names, until_ms FROM deletions WHERE done_at IS NULL ORDER BY rowid LIMIT 1"
        with self._file.held() as db:
            row = db.execute(query).fetchone()
        return Due(row["id"], json.loads(row["names"]), row["until_ms"]) if row else None

    def finish(self, due: Due) -> None:
        """The store is rid of it. Orders stay, and stand: deleting its data must not set an agent free."""
        until = datetime.fromtimestamp((due.until_ms + 1) / 1000, UTC).isoformat()
        for start in range(0, len(due.names), _NAMES_AT_ONCE):
            names = json.dumps(due.names[start : start + _NAMES_AT_ONCE])
            values = {"names": names, "until": until, "reason": DELETED_REASON}
            with self._file.held() as db, db:
                reworded = {row["id"] for row in db.execute(f"SELECT id FROM orders {FROM_FINDINGS}", values)}
                db.execute(_REWORD, values)
                db.execute(UNCONFIRM, values)
            if reworded:
                self._orders.reword(reworded, DELETED_REASON)
        with self._file.held() as db, db:
            db.execute("UPDATE deletions SET names = '[]' WHERE id = ?", (due.id,))
        if not self._file.empty_log():
            raise Unavailable("another program is reading the orders' file")
        with self._file.held() as db, db:
            db.execute("UPDATE deletions SET done_at = ? WHERE id = ?", (_now(), due.id))


def _now() -> str:
    return datetime.now(UTC).isoformat()
