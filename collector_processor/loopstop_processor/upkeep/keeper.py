"""The thread that applies retention and carries out deletions, on a client that nobody else waits for."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from loopstop_processor import audit
from loopstop_processor.errors import Unavailable
from loopstop_processor.history import History
from loopstop_processor.order_book import OrderBook
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.store.clients import Clients
from loopstop_processor.store.reader import Reader
from loopstop_processor.store.rows import Rows
from loopstop_processor.store.writer import Writer
from loopstop_processor.upkeep import retention
from loopstop_processor.upkeep.deletion_book import Deletion, DeletionBook, Due
from loopstop_processor.upkeep.purge import purge
from loopstop_processor.upkeep.retention import Retention
from loopstop_processor.upkeep.selection import Extent, Whose, select

logger = logging.getLogger("loopstop.upkeep")

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 2.0
_RENEWAL_SECONDS = 3600
_CLOSE_SECONDS = 5


@dataclass(frozen=True)
class Holders:
    """The parts of the server that hold something of a session."""

    clients: Clients
    writer: Writer
    pipeline: Pipeline
    history: History
    orders: OrderBook
    forget_notices: Callable[[set[str]], None]


class Keeper:
    """Safe to share between threads. Every question raises Unavailable while a store is away."""

    def __init__(self, holders: Holders, wanted: Retention | None, book: DeletionBook | None = None) -> None:
        """With no retention wanted, the store keeps the one that it has."""
        self._holders, self._wanted = holders, wanted
        self._reader, self._book = Reader(holders.clients), book or DeletionBook(holders.orders)
        self._retention: Retention | None = None
        self._renewed_at: float | None = None
        self._is_audited = False
        self._trouble = ""
        self._asked, self._closed = threading.Event(), threading.Event()
        # A daemon, since a server that hangs holds it for minutes.
        self._thread = threading.Thread(target=self._run, name="loopstop-upkeep", daemon=True)
        self._thread.start()

    def preview(self, whose: Whose) -> Extent:
        return select(self._reader, whose).extent

    def delete(self, whose: Whose, author: str, reason: str) -> Deletion:
        """Returns once it is on record. From then on it will be finished, whatever happens."""
        found = select(self._reader, whose)
        # The stored time counts too, in case the clock has been put back.
        until_ms = self._cut_off(set(found.names), found.last_received_ms)
        deletion = self.deletion(self._book.enter(whose, found, until_ms, author, reason))
        self._asked.set()
        assert deletion
        return deletion

    def deletion(self, deletion_id: str) -> Deletion | None:
        found = self._book.one(deletion_id)
        return found and self._with_trouble(found)

    def deletions(self, limit: int) -> list[Deletion]:
        return [self._with_trouble(one) for one in self._book.latest(limit)]

    def close(self) -> None:
        """What is left undone is taken up at the next start."""
        self._closed.set()
        self._asked.set()
        self._thread.join(_CLOSE_SECONDS)

    def _with_trouble(self, deletion: Deletion) -> Deletion:
        return deletion.model_copy(update={"trouble": "" if deletion.done_at else self._trouble})

    def _run(self) -> None:
        while not self._closed.is_set():
            # Each has its turn, even if the other fails.
            troubles = [self._attempt(self._keep_retention), self._attempt(self._delete_all)]
            trouble = troubles[1] or troubles[0]
            if trouble and not (self._trouble or self._closed.is_set()) and self._holders.clients.are_open:
                logger.error("Retention or a deletion has to wait: %s", trouble)
            self._trouble = trouble
            self._asked.wait(_RETRY_SECONDS if trouble else _RENEWAL_SECONDS)
            self._asked.clear()

    def _attempt(self, job: Callable[[], None]) -> str:
        try:
            self._pause(0)
            job()
        except Unavailable as error:
            return str(error)
        except Exception as bug:
            if not self._trouble:
                logger.exception("The store could not be looked after.")
            return f"a fault in Loopstop: {type(bug).__name__}"
        return ""

    def _pause(self, seconds: float = _POLL_SECONDS) -> None:
        if self._closed.wait(seconds):
            raise Unavailable("the server is stopping")

    def _keep_retention(self) -> None:
        if self._retention is None:
            self._retention = self._settle_retention()
        if self._renewed_at is None or time.time() - self._renewed_at >= _RENEWAL_SECONDS:
            self._renew_aliases(self._retention)

    def _settle_retention(self) -> Retention:
        with self._holders.clients.for_long_work() as client:
            kept, is_applied = retention.recorded(client)
            if self._wanted is not None and self._wanted != kept:
                self._audit_once(f"data is kept {self._wanted}, and was kept {kept}")
                kept, is_applied = self._wanted, False
                retention.record(client, kept, is_applied)
            if not is_applied:
                self._renew_aliases(kept)
                retention.apply(client, kept, self._pause)
                retention.record(client, kept, is_applied=True)
        if self._wanted is not None:
            logger.info("Data is kept %s.", kept)
        elif kept.days:
            logger.info("Data is kept %s, as was set before. --retention changes that.", kept)
        return kept

    def _audit_once(self, change: str) -> None:
        """It comes before the change, which may take many tries."""
        if not self._is_audited:
            self._holders.orders.journal.commit(
                audit.Note("retention", "serve", "--retention", detail=change)
            )
            self._is_audited = True

    def _renew_aliases(self, kept: Retention) -> None:
        began = time.time()
        if kept.days:
            hours = 24 * kept.days if self._renewed_at is None else int(abs(began - self._renewed_at) / 3600)
            with self._holders.clients.for_long_work() as client:
                retention.renew_aliases(client, self._reader, hours + 2)
        self._renewed_at = began

    def _delete_all(self) -> None:
        while due := self._book.next_due():
            if due.names:
                self._purge(due)
            self._book.finish(due)

    def _purge(self, due: Due) -> None:
        names = set(due.names)
        with self._holders.clients.for_long_work() as client:
            self._flush()
            purge(client, due, lambda: self._forget(names), self._pause)
        self._forget_history(names)

    def _cut_off(self, names: set[str], not_before_ms: int) -> int:
        return self._holders.pipeline.forget(names, not_before_ms)

    def _flush(self) -> None:
        """Rows from before the deletion may still be on their way to the store."""
        flushed: Future[Unavailable | None] = Future()
        self._holders.writer.write(Rows(), flushed.set_result)
        if failure := flushed.result():
            raise Unavailable(str(failure))

    def _forget(self, names: set[str]) -> None:
        """Again, since a session that went on may have been rebuilt from the spans that are gone now."""
        self._holders.pipeline.forget(names)
        self._holders.history.forget(names)
        self._holders.forget_notices(names)

    def _forget_history(self, names: set[str]) -> None:
        self._holders.history.forget(names)
