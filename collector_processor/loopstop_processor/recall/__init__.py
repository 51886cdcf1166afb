"""Brings sessions back from the store: after they fell idle, or after the process that judged them ended."""

import logging
import threading
import time
from collections import deque
from itertools import islice

from loopstop_detection.step import Step
from loopstop_processor.errors import Unavailable
from loopstop_processor.recall.known import KnownNames
from loopstop_processor.recall.open_ends import open_ends
from loopstop_processor.recall.past import Past
from loopstop_processor.recall.reading import Ask, pasts
from loopstop_processor.store.database import brief
from loopstop_processor.store.reader import Reader

__all__ = ["Ask", "Past", "Recall"]

logger = logging.getLogger("loopstop.recall")

_START_SECONDS = 2.0
_CLOSE_SECONDS = 2.0
_RETRY_SECONDS = 1.0
_ASKS_AT_ONCE = 500
# Queries cost about the same for one session as for hundreds, so after a round asks are left to gather.
_LONGEST_REST_SECONDS = 0.2
_REST_PER_WORK = 3


class Recall:
    """Reads and replays on a thread of its own. Nothing that is asked of it waits for the store."""

    def __init__(self, reader: Reader) -> None:
        # The ids of sessions that have spans, and the aliases of sessions. Add those that leave memory.
        self.sessions = KnownNames("spans", "session_id")
        self.aliases = KnownNames("aliases", "alias")
        # For the asker to take. No past means that it could not be replayed.
        self.answers: deque[tuple[Ask, Past | None]] = deque()
        self.open_ends: deque[Step] = deque()
        self._reader = reader
        self._asks: dict[Ask, None] = {}
        self._changed = threading.Condition()
        self._is_failing = False
        self._working_since: float | None = None
        self._is_stale = True
        self._surveyed = threading.Event()
        self._closed = threading.Event()
        # A daemon, since a store that hangs holds it for minutes.
        self._thread = threading.Thread(target=self._run, name="loopstop-recall", daemon=True)
        self._thread.start()
        self._surveyed.wait(_START_SECONDS)

    def ask(self, ask: Ask) -> None:
        with self._changed:
            self._asks[ask] = None
            self._changed.notify()

    def withdraw(self, ask: Ask) -> None:
        with self._changed:
            self._asks.pop(ask, None)

    def survey(self) -> None:
        """Learn anew what the store holds, as one must before taking over another process's sessions."""
        with self._changed:
            self._is_stale = True
            self.sessions.doubt()
            self.aliases.doubt()
            self._surveyed.clear()
            self._changed.notify()
        self._surveyed.wait(_START_SECONDS)

    def answers_within(self, seconds: float) -> bool:
        """Whether it is worth waiting so long: the store is there, and has not kept us waiting already."""
        since = self._working_since
        return not self._is_failing and (since is None or time.monotonic() - since < seconds)

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._asks or self._is_stale or self._closed.is_set())
            if self._closed.is_set():
                return
            began = self._working_since = time.monotonic()
            try:
                self._survey() if self._is_stale else self._answer()
                self._is_failing = False
            except Unavailable as error:
                # The writer reports a store that is away.
                logger.debug("Sessions cannot be brought back just now: %s", error)
                self._is_failing = True
            self._working_since = None
            if self._is_failing or not self._is_stale:
                self._surveyed.set()
            rest = min(_REST_PER_WORK * (time.monotonic() - began), _LONGEST_REST_SECONDS)
            if self._is_failing or len(self._asks) < _ASKS_AT_ONCE:
                self._closed.wait(_RETRY_SECONDS if self._is_failing else rest)

    def _survey(self) -> None:
        self._is_stale = False
        try:
            self.sessions.load(self._reader)
            self.aliases.load(self._reader)
        except Unavailable:
            self._is_stale = True
            raise
        try:
            self.open_ends.extend(open_ends(self._reader))
        except Exception as error:
            # Trying again would keep every session with an id waiting.
            logger.error("Conversations with no id will go on as new sessions: %s", brief(error))

    def _answer(self) -> None:
        with self._changed:
            asks = list(islice(self._asks, _ASKS_AT_ONCE))
        try:
            for ask, past in pasts(self._reader, asks):
                self._give(ask, past)
                if self._closed.is_set():
                    return
        except Unavailable:
            raise
        except Exception:
            logger.exception("Sessions could not be brought back, and count afresh.")
            for ask in asks:
                self._give(ask, None)

    def _give(self, ask: Ask, past: Past | None) -> None:
        with self._changed:
            if ask in self._asks:
                del self._asks[ask]
                self.answers.append((ask, past))
        self._working_since = time.monotonic()
