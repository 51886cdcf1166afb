"""The audit log: who changed what, when and why."""

import sqlite3
from datetime import UTC, datetime

from pydantic import AwareDatetime, BaseModel, Field

from loopstop_detection.orders import Order
from loopstop_processor.control_file import ControlFile


class AuditEntry(BaseModel):
    number: int
    at: AwareDatetime
    action: str = Field(
        description="An order's effect, `release`, `approve`, `trial`, `policy`, `refuse`, `retention` or "
        "`delete`."
    )
    author: str
    reason: str
    order: Order | None
    detail: str = Field(description="What it was about, where the order does not say.")


def write(
    db: sqlite3.Connection,
    action: str,
    author: str,
    reason: str,
    order_id: str = "",
    detail: str = "",
    at: datetime | None = None,
) -> None:
    """Call this in the transaction that makes the change, so that neither is kept without the other."""
    row = ((at or datetime.now(UTC)).isoformat(), action, order_id, author, reason, detail)
    db.execute("INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?)", row)


def read(file: ControlFile, limit: int, before: int | None = None) -> list[AuditEntry]:
    """The newest first."""
    query = (
        "SELECT audit.rowid AS number, at, action, author, reason, detail, body FROM audit "
        "LEFT JOIN orders ON id = order_id WHERE number < :before ORDER BY number DESC LIMIT :limit"
    )
    with file.held() as db:
        rows = db.execute(query, {"limit": limit, "before": before or 2**63 - 1}).fetchall()
    return [
        AuditEntry.model_validate({**row, "order": row["body"] and Order.model_validate_json(row["body"])})
        for row in rows
    ]
