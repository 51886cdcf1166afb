"""Examines, in the background, each session that has changed and has findings or is long."""

import logging
import threading
import time
from collections.abc import Callable
from itertools import islice
from typing import Any

from loopstop_detection.postmortem.shapes import Loop
from loopstop_detection.text import printable
from loopstop_processor.errors import Unavailable
from loopstop_processor.history.postmortems import LONG_SPANS, PostMortems, examined
from loopstop_processor.history.tallies import MOST_TOKENS, Tally, tallies
from loopstop_processor.store.reader import Reader

logger = logging.getLogger("loopstop.history")

_MOST_DUE = 10_000
_SESSIONS_AT_ONCE = 50
_ROUND_SECONDS = 0.5
_UNEXAMINED = """
    SELECT session_id FROM sessions FINAL
    WHERE (findings > 0 OR spans >= {long:UInt64})
        AND (session_id, spans, findings) NOT IN (SELECT session_id, spans, findings FROM examinations FINAL)
    ORDER BY last_received_at DESC LIMIT {limit:UInt32}
"""


class Examiner:
    """Any thread may name a session. One does the work."""

    def __init__(self, reader: Reader, post_mortems: PostMortems, pause: Callable[[], None]) -> None:
        self._reader = reader
        self._post_mortems = post_mortems
        self._pause = pause
        self._lock = threading.Lock()
        self._due: dict[str, None] = {}
        self._awaited: dict[str, None] = {}
        # The store knows what is due, so the lists here may be lost or cut short.
        self._has_missed = True

    def note(self, tally: Tally) -> None:
        if tally.findings or tally.spans >= LONG_SPANS:
            with self._lock:
                if len(self._due) < _MOST_DUE:
                    self._due[tally.session_id] = None
                else:
                    self._has_missed = True

    def doubt(self) -> None:
        """Another process may have ended with sessions due."""
        self._has_missed = True

    def hurry(self, session_id: str) -> None:
        """Someone is looking at this session."""
        with self._lock:
            self._awaited[session_id] = None

    def is_awaited(self) -> bool:
        return bool(self._awaited)

    def work(self) -> None:
        """Examine a few sessions. Raises Unavailable, and then comes back to them."""
        if self._has_missed and len(self._due) < _MOST_DUE // 2:
            self._look_for_missed()
        with self._lock:
            names = [*self._awaited, *islice(self._due, _SESSIONS_AT_ONCE)]
        rows: list[dict[str, Any]] = []
        ends = time.monotonic() + _ROUND_SECONDS
        taken = self._take(names)
        try:
            waiting = sorted(tallies(self._reader, names), key=lambda one: taken.get(one.session_id, -1))
            while waiting and (not rows or time.monotonic() < ends):
                rows += self._examine(waiting.pop(0))
            self._reader.keep("examinations", rows)
        except Unavailable:
            self._put_back(names)
            raise
        self._put_back([tally.session_id for tally in waiting])

    def _take(self, names: list[str]) -> dict[str, int]:
        """Before they are read, so that a change from here on makes them due again. Gives their places."""
        with self._lock:
            for name in names:
                self._due.pop(name, None)
                self._awaited.pop(name, None)
        return {name: names.index(name) for name in names}

    def _put_back(self, names: list[str]) -> None:
        with self._lock:
            self._due = dict.fromkeys(names) | self._due

    def _look_for_missed(self) -> None:
        self._has_missed = False
        try:
            missed = self._reader.query(_UNEXAMINED, {"long": LONG_SPANS, "limit": _MOST_DUE})
        except Unavailable:
            self._has_missed = True
            raise
        with self._lock:
            self._due |= dict.fromkeys(name for (name,) in missed)
            self._has_missed |= len(missed) == _MOST_DUE

    def _examine(self, tally: Tally) -> list[dict[str, Any]]:
        try:
            loops = [_columns(loop) for loop in self._post_mortems.fresh(tally, self._pause).loops]
        except Unavailable:
            raise
        except Exception:
            logger.exception("Session %s could not be examined.", printable(tally.session_id, 80))
            loops = []
        row = examined(tally) | {"loops": loops}
        # What was examined under an earlier name is now part of this.
        return [row, *(row | {"session_id": alias, "loops": []} for alias in tally.aliases)]


def _columns(loop: Loop) -> tuple[object, ...]:
    waste = loop.waste
    tokens = waste.tokens if waste else None
    return (
        *(loop.fingerprint, loop.title, loop.summary, loop.detector, loop.action.value),
        *(loop.service, loop.version, int(loop.began_at.timestamp() * 1000), loop.stopped_at is not None),
        *(waste.steps if waste else 0, tokens and min(tokens, MOST_TOKENS), waste.dollars if waste else None),
    )
