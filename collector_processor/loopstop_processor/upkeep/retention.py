"""How long the store keeps what it is given. ClickHouse does the deleting, by each table's TTL."""

from dataclasses import dataclass
from typing import NamedTuple

from clickhouse_connect.driver.client import Client

from loopstop_processor.store.reader import Reader
from loopstop_processor.upkeep.mutations import Pause, alter

# A TTL is a 32-bit time, and one that wrapped round would lie in the past.
MOST_DAYS = 3650


class _Expiry(NamedTuple):
    column: str
    extra_hours: int = 0


# A day's spans go together, so its first stays a day longer. What spans need outlasts that, and is listed
# first, so that it is also the first to be given more time.
EXPIRIES = {
    "chunks": _Expiry("received_at", 25),
    "aliases": _Expiry("needed_at", 48),
    "spans": _Expiry("received_at"),
    "findings": _Expiry("received_at"),
    "sessions": _Expiry("last_received_at"),
    "examinations": _Expiry("last_received_at"),
    "postmortems": _Expiry("last_received_at"),
}

_WITH_OLD_ALIASES = """
    SELECT session_id, toUnixTimestamp64Milli(max(heard)) FROM aliases FINAL
    JOIN (
        SELECT session_id, last_received_at AS heard FROM sessions
        WHERE last_received_at >= now() - toIntervalHour({hours:UInt32})
    ) AS at_work USING session_id
    WHERE needed_at < heard - INTERVAL 12 HOUR GROUP BY session_id
"""
_ALIASES = """
    SELECT alias, session_id, toUnixTimestamp64Milli(min(received_at)) FROM aliases
    WHERE alias IN {names:Array(String)} GROUP BY alias, session_id
"""


@dataclass(frozen=True)
class Retention:
    # None keeps everything.
    days: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Retention":
        if text == "forever":
            return cls()
        number = text.removesuffix("d")
        if number == text or not (number.isdecimal() and len(number) < 9 and 1 <= int(number) <= MOST_DAYS):
            raise ValueError(f"takes from 1d to {MOST_DAYS}d, or forever, not '{text}'")
        return cls(int(number))

    def __str__(self) -> str:
        return "forever" if self.days is None else f"for {self.days} day{'s' * (self.days != 1)}"


def recorded(client: Client) -> tuple[Retention, bool]:
    """What was last set, and whether every table has it yet."""
    rows = client.query("SELECT days, is_applied FROM retention ORDER BY number DESC LIMIT 1").result_rows
    return (Retention(rows[0][0]), rows[0][1]) if rows else (Retention(), True)


def record(client: Client, retention: Retention, is_applied: bool) -> None:
    number = client.query("SELECT max(number) + 1 FROM retention").result_rows[0][0]
    client.insert("retention", [[number, retention.days, is_applied]], ["number", "days", "is_applied"])


def apply(client: Client, retention: Retention, pause: Pause) -> None:
    for table, (column, extra_hours) in EXPIRIES.items():
        # A part remembers when it expires even once the TTL is removed, and would be dropped by that as soon
        # as any TTL is set again. So a TTL is made the longest before it is removed.
        hours = (retention.days or MOST_DAYS) * 24 + extra_hours
        alter(client, f"{table} MODIFY TTL toDateTime({column}) + toIntervalHour({hours})", pause)
        if retention.days is None:
            alter(client, f"{table} REMOVE TTL", pause)


def renew_aliases(client: Client, reader: Reader, hours: int) -> None:
    """Have the aliases of the sessions heard from within this time last as long as their latest spans."""
    heard: dict[str, int] = dict(client.query(_WITH_OLD_ALIASES, {"hours": hours}).result_rows)  # type: ignore[arg-type]
    sessions = reader.with_aliases(heard)
    reader.keep(
        "aliases",
        [
            {"alias": alias, "session_id": target, "received_at": at, "needed_at": heard[sessions[alias]]}
            for alias, target, at in reader.among(_ALIASES, sessions)
        ],
    )
