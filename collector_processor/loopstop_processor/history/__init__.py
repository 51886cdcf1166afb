"""Stored sessions: lists of them, their post-mortems, and their loops by fingerprint."""

import logging
import threading
import time
from collections.abc import Callable

from loopstop_detection.policy import Policy
from loopstop_detection.postmortem.shapes import Outline, PostMortem
from loopstop_processor.errors import Unavailable
from loopstop_processor.history import lists
from loopstop_processor.history.catalog import Catalog
from loopstop_processor.history.examiner import Examiner
from loopstop_processor.history.postmortems import PostMortems
from loopstop_processor.history.shapes import LoopGroup, SessionPage, SessionQuery, SessionSummary
from loopstop_processor.history.tallies import tallies
from loopstop_processor.history.under_way import UnderWay
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store.reader import Reader
from loopstop_processor.store.writer import Writer

__all__ = ["History", "LoopGroup", "SessionPage", "SessionQuery", "SessionSummary"]

logger = logging.getLogger("loopstop.history")

_TICK_SECONDS = 0.25
_REST_SECONDS = 1.0
# A job rests this many times as long as it worked, which leaves most of the time to ingest. While someone
# waits for a post-mortem, it rests only as long as it worked.
_REST_PER_WORK = 4
# A short job is mostly the fixed cost of its queries, so it rests longer. A list catches up when asked for.
_LIGHT_REST_PER_WORK = 50
_LONGEST_LIGHT_REST_SECONDS = 5.0
_CLOSE_SECONDS = 5


class History:
    """Safe to share between threads. Every question raises Unavailable while the store is away."""

    def __init__(
        self,
        reader: Reader,
        writer: Writer,
        policy: Callable[[], Policy],
        tensions: Callable[[list[str]], dict[str, float]],
    ) -> None:
        self._reader = reader
        self._tensions = tensions
        self._closed = threading.Event()
        self._under_way = UnderWay()
        self._post_mortems = PostMortems(reader, policy)
        self._examiner = Examiner(reader, self._post_mortems, self._pause)
        self._catalog = Catalog(reader, self._examiner.note)
        writer.on_stored = self._catalog.note
        self._threads = [
            threading.Thread(target=self._repeat, args=job, name="loopstop-history", daemon=True)
            for job in ((self._catalog.catch_up,), (self._examiner.work, self._examiner.is_awaited))
        ]
        for thread in self._threads:
            thread.start()

    def post_mortem(self, name: str) -> PostMortem | None:
        """By id or alias. A long session's may be behind while a fresh one is made. Do not alter it."""
        with self._under_way.work():
            for tally in tallies(self._reader, [name]):
                made = self._post_mortems.latest(tally)
                if made is None or not made.is_long:
                    return self._post_mortems.fresh(tally, self._pause)
                if not self._post_mortems.is_fresh(made, tally):
                    self._examiner.hurry(tally.session_id)
                return made.post_mortem
        return None

    def outline(self, name: str) -> Outline | None:
        whole = self.post_mortem(name)
        return Outline(**{key: getattr(whole, key) for key in Outline.model_fields}) if whole else None

    def sessions(self, query: SessionQuery) -> SessionPage:
        """The one last heard from comes first."""
        with self._under_way.work():
            self._catalog.catch_up()
        page = lists.sessions(self._reader, query)
        tensions = self._tensions([summary.session_id for summary in page.sessions])
        for summary in page.sessions:
            summary.tension = tensions.get(summary.session_id)
        return page

    def loops(self, since_seconds: float | None, service: str = "", limit: int = 100) -> list[LoopGroup]:
        """The most wasteful first. Times are those of the spans."""
        return lists.loops(self._reader, since_seconds, service, limit)

    def forget(self, names: set[str]) -> None:
        """Rows under these names have been deleted. Waits for the work that may have read them before."""
        self._post_mortems.forget(names)
        self._under_way.wait()
        self._post_mortems.forget(names)
        self._catalog.note(names)

    def take_over(self) -> None:
        """Do what another node has left undone. This does not wait."""
        self._catalog.doubt()
        self._examiner.doubt()

    def is_empty(self) -> bool:
        return not self._reader.query("SELECT 1 FROM spans LIMIT 1", {})

    def close(self) -> None:
        """What is left undone is found again at the next start."""
        self._closed.set()
        for thread in self._threads:
            thread.join(_CLOSE_SECONDS)

    def _pause(self) -> None:
        if self._closed.is_set():
            raise Unavailable("the server is stopping")
        right_of_way.give_way()

    def _repeat(self, job: Callable[[], None], is_awaited: Callable[[], bool] = lambda: False) -> None:
        worked, ended = 0.0, time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            light_rest = min(_LONGEST_LIGHT_REST_SECONDS, worked * _LIGHT_REST_PER_WORK)
            rest = worked if is_awaited() else max(_REST_SECONDS, light_rest, worked * _REST_PER_WORK)
            if time.monotonic() < ended + rest:
                continue
            began = time.monotonic()
            try:
                with self._under_way.work():
                    job()
            except Unavailable as error:
                # The writer reports a store that is away, and a wait for it is no work to rest from.
                logger.debug("History has to wait: %s", error)
                began = time.monotonic()
            except Exception:
                logger.exception("History could not be kept up to date.")
            ended = time.monotonic()
            worked = ended - began
