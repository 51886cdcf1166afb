"""Waiting for ClickHouse's work in the background, in a way that lets the server stop meanwhile."""

from collections.abc import Callable

from clickhouse_connect.driver.client import Client

from loopstop_processor.errors import Unavailable
from loopstop_processor.store.database import brief

# Waits a moment. Raises Unavailable when the server is stopping.
Pause = Callable[[], None]

_UNFINISHED = """
    SELECT latest_fail_reason FROM system.mutations WHERE database = currentDatabase() AND NOT is_done
"""
# Only a query that names `_state` is shown the parts whose files are being removed.
_REPLACED = """
    SELECT table, name FROM system.parts WHERE database = currentDatabase() AND _state != 'Active'
"""


def alter(client: Client, change: str, pause: Pause, parameters: dict[str, object] | None = None) -> None:
    """Returns when every part has been changed. Raises Unavailable."""
    # A change that keeps failing is tried again by ClickHouse, and must not be piled upon.
    _wait(client, pause)
    client.command(f"ALTER TABLE {change} SETTINGS alter_sync = 0, mutations_sync = 0", parameters)
    _wait(client, pause)


def wait_for_removal(client: Client, pause: Pause) -> None:
    """Returns when the parts that have been replaced by now are off the disk."""
    left = set(client.query(_REPLACED).result_rows)
    while left:
        pause()
        left &= set(client.query(_REPLACED).result_rows)


def _wait(client: Client, pause: Pause) -> None:
    while unfinished := client.query(_UNFINISHED).result_rows:
        if failure := max(reason for (reason,) in unfinished):
            raise Unavailable(f"the store cannot rewrite its parts: {brief(Exception(failure))}")
        pause()
