"""Removing sessions from ClickHouse's tables and from its disk. It is safe to do again after a crash."""

from collections.abc import Callable
from hashlib import sha256

from clickhouse_connect.driver.client import Client

from loopstop_processor.store import schema
from loopstop_processor.upkeep.deletion_book import Due
from loopstop_processor.upkeep.mutations import Pause, alter, wait_for_removal

_LISTED = "{column} IN (SELECT name FROM deleting WHERE deletion = {{id:String}})"
# Replicated tables refuse a subquery, since each replica might answer it differently.
_HASHED = "lower(hex(substring(SHA256({column}), 1, 16))) IN {{hashes:Array(String)}}"
_HASHES_AT_ONCE = 2000
_IN_TIME = "received_at <= fromUnixTimestamp64Milli({until:Int64})"

# With the columns that name a session. Spans go before what they need.
RECEIVED = {
    "spans": ("session_id",),
    "chunks": ("session_id",),
    "findings": ("session_id",),
    "aliases": ("session_id", "alias"),
}
# These rows go whenever they were made, and are made again from any spans that are left.
DERIVED = ("sessions", "examinations", "postmortems")


def purge(client: Client, due: Due, forget: Callable[[], None], pause: Pause) -> None:
    """`forget` drops what was read from the tables, and waits for the work that still holds some of it."""
    if schema.is_replicated(client):
        hashes = [sha256(name.encode()).hexdigest()[:32] for name in due.names]
        for start in range(0, len(hashes), _HASHES_AT_ONCE):
            some = hashes[start : start + _HASHES_AT_ONCE]
            _delete(client, _HASHED, {"hashes": some, "until": due.until_ms}, forget, pause)
    else:
        client.insert("deleting", [[due.id, name] for name in due.names], ["deletion", "name"])
        _delete(client, _LISTED, {"id": due.id, "until": due.until_ms}, forget, pause)
        alter(client, "deleting DELETE WHERE deletion = {id:String}", pause, {"id": due.id})
    wait_for_removal(client, pause)


def _delete(
    client: Client, is_named: str, values: dict[str, object], forget: Callable[[], None], pause: Pause
) -> None:
    # Not `DELETE FROM`, which only hides the rows.
    for table, columns in RECEIVED.items():
        is_theirs = " OR ".join(is_named.format(column=column) for column in columns)
        alter(client, f"{table} DELETE WHERE ({is_theirs}) AND {_IN_TIME}", pause, values)
    forget()
    for table in DERIVED:
        alter(client, f"{table} DELETE WHERE {is_named.format(column='session_id')}", pause, values)
