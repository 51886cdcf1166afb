"""Keeps the table of sessions in step with the spans and findings that are stored."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from loopstop_detection.report import verdict
from loopstop_processor.history.tallies import Tally, tallies
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store.reader import Reader
from loopstop_processor.store.rows import now_ms

# A span is stored some time after it is received, so a restart looks this far behind its last listing.
_MARGIN_MS = 300_000
# Past this many, the names are dropped, and found again as they are after a restart.
_MOST_CHANGED = 200_000
_SESSIONS_AT_ONCE = 1000
_MISSED = """
    SELECT DISTINCT session_id FROM spans WHERE received_at >= fromUnixTimestamp64Milli({since:Int64})
    UNION DISTINCT
    SELECT session_id FROM findings WHERE received_at >= fromUnixTimestamp64Milli({since:Int64})
    UNION DISTINCT
    SELECT alias FROM aliases WHERE alias IN (SELECT session_id FROM sessions FINAL)
"""


class Catalog:
    """Safe to share between threads."""

    def __init__(self, reader: Reader, on_listed: Callable[[Tally], None]) -> None:
        self._reader = reader
        self._on_listed = on_listed
        self._changed: set[str] = set()
        self._has_missed = True
        self._listed_ms = 0
        self._noting = threading.Lock()
        self._listing = threading.Lock()

    def note(self, names: Iterable[str]) -> None:
        """Rows have been stored under these names. This does not wait for the store."""
        with self._noting:
            self._changed.update(names)
            if len(self._changed) > _MOST_CHANGED:
                self._changed, self._has_missed = set(), True

    def doubt(self) -> None:
        """Another process has stored rows, and may have ended before it listed them."""
        with self._noting:
            self._has_missed = True

    def catch_up(self) -> None:
        """When this returns, the table has all that was stored before the call. Raises Unavailable."""
        with self._listing:
            with self._noting:
                names, self._changed = self._changed, set()
                has_missed, self._has_missed = self._has_missed, False
            try:
                self._list(sorted(names | self._missed() if has_missed else names))
            except Exception:
                self._has_missed |= has_missed
                self.note(names)
                raise

    def _missed(self) -> set[str]:
        ((latest,),) = self._reader.query("SELECT toUnixTimestamp64Milli(max(listed_at)) FROM sessions", {})
        self._listed_ms = max(self._listed_ms, latest)
        return {name for (name,) in self._reader.query(_MISSED, {"since": max(0, latest - _MARGIN_MS)})}

    def _list(self, names: list[str]) -> None:
        # The later row wins, even if the clock has been put back.
        self._listed_ms = max(self._listed_ms + 1, now_ms())
        changed = {
            tally.session_id: tally
            for start in range(0, len(names), _SESSIONS_AT_ONCE)
            for tally in tallies(self._reader, names[start : start + _SESSIONS_AT_ONCE])
        }
        rows = []
        for tally in changed.values():
            right_of_way.give_way()
            row = _row(tally) | {"listed_at": self._listed_ms}
            rows += [row, *(row | {"session_id": alias, "is_alias": 1} for alias in tally.aliases)]
        # One insert, since the latest `listed_at` tells a restarted server that all before it is listed.
        self._reader.keep("sessions", rows)
        for tally in changed.values():
            self._on_listed(tally)


def _row(tally: Tally) -> dict[str, Any]:
    strongest = verdict(tally.findings)
    return {
        "session_id": tally.session_id,
        "started_at": tally.started_ms,
        "last_received_at": tally.last_received_ms,
        "services": sorted(tally.services),
        "users": sorted(tally.users),
        "agents": sorted(tally.agents),
        "tools": sorted(tally.tools),
        "spans": tally.spans,
        "steps": tally.steps,
        "tokens": tally.tokens,
        "findings": len(tally.findings),
        "verdict": strongest,
        "detectors": sorted({finding.detector for finding in tally.findings}),
        "finding": next((one.message for one in tally.findings if one.action.value == strongest), ""),
        "is_alias": 0,
    }
