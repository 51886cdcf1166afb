"""Removing sessions from ClickHouse's tables and from its disk. It is safe to do again after a crash."""

from collections.abc import Callable

from clickhouse_connect.driver.client import Client

from loopstop_processor.upkeep.deletion_book import Due
from loopstop_processor.upkeep.mutations import Pause, alter, wait_for_removal

_NAMED = "IN (SELECT name FROM deleting WHERE deletion = {id:String})"
_IN_TIME = "received_at <= fromUnixTimestamp64Milli({until:Int64})"

# Spans go before what they need.
RECEIVED = {
    "spans": f"session_id {_NAMED}",
    "chunks": f"session_id {_NAMED}",
    "findings": f"session_id {_NAMED}",
    "aliases": f"session_id {_NAMED} OR alias {_NAMED}",
}
# These rows go whenever they were made, and are made again from any spans that are left.
DERIVED = ("sessions", "examinations", "postmortems")


def purge(client: Client, due: Due, forget: Callable[[], None], pause: Pause) -> None:
    """`forget` drops what was read from the tables, and waits for the work that still holds some of it."""
    values: dict[str, object] = {"id": due.id, "until": due.until_ms}
    client.insert("deleting", [[due.id, name] for name in due.names], ["deletion", "name"])
    # Not `DELETE FROM`, which only hides the rows.
    for table, is_theirs in RECEIVED.items():
        alter(client, f"{table} DELETE WHERE ({is_theirs}) AND {_IN_TIME}", pause, values)
    forget()
    for table in DERIVED:
        alter(client, f"{table} DELETE WHERE session_id {_NAMED}", pause, values)
    alter(client, "deleting DELETE WHERE deletion = {id:String}", pause, values)
    wait_for_removal(client, pause)
