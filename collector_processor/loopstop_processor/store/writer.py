"""Group commit: many exports share one insert, and each hears when its spans are stored."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from clickhouse_connect.driver.insert import InsertContext

from loopstop_processor.errors import Unavailable
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store.chunker import Chunker
from loopstop_processor.store.clients import Clients
from loopstop_processor.store.database import brief
from loopstop_processor.store.rows import COLUMNS, Row, Rows

logger = logging.getLogger("loopstop.store")

Done = Callable[[Unavailable | None], None]

# An insert costs about the same however small, and each leaves a part to be merged. So rows wait a moment for
# company, unless there are enough of them and no more are on their way.
_LINGER_SECONDS = 0.1
_ENOUGH_SPANS = 256
_RETRY_SECONDS = 1.0
_OWED_ROWS = 200_000
# While one write takes longer, others are refused. Left to wait, they would crowd out the spans to be judged.
STALL_SECONDS = 5.0


class Writer:
    def __init__(self, clients: Clients) -> None:
        # Hears the names under which rows were stored, before their senders do. It must not wait.
        self.on_stored: Callable[[set[str]], None] = lambda _: None
        self._clients = clients
        self._contexts: dict[str, InsertContext] = {}
        self._changed = threading.Condition()
        self._waiting: list[tuple[Rows, Done | None]] = []
        self._waiting_spans = 0
        self._is_enough = False
        self._closing = False
        self._failed = False
        self._writing_since: float | None = None
        self._being_written: list[Done | None] = []
        self._is_draining = False
        # A sender resends refused spans, but these are made only once, so they are kept until stored.
        self._owed: dict[str, deque[Row]] = {t: deque(maxlen=_OWED_ROWS) for t in ("aliases", "findings")}
        self.chunker = Chunker()
        self._thread = threading.Thread(target=self._run, name="loopstop-writer", daemon=True)
        self._thread.start()

    @property
    def failing(self) -> bool:
        return self._failed or self._is_stalled() or not self._clients.are_open

    def write(self, rows: Rows, done: Done | None = None, more_to_come: bool = False) -> None:
        """Queue rows. `done` is called on another thread, with the failure if there was one."""
        with self._changed:
            self._waiting.append((rows, done))
            self._waiting_spans += len(rows.spans)
            self._is_enough |= bool(rows.spans) and not more_to_come and self._waiting_spans >= _ENOUGH_SPANS
            if self._is_enough or len(self._waiting) == 1:
                self._changed.notify()

    def tend(self) -> None:
        """Call this now and then. It refuses the spans that wait behind a write which has stalled."""
        if not self._is_stalled():
            return
        with self._changed:
            refused, self._waiting, self._waiting_spans, self._is_enough = self._waiting, [], 0, False
            self._owe([rows for rows, _ in refused])
            senders = [done for _, done in refused] + (self._take_senders() if self._is_draining else [])
        for done in filter(None, senders):
            done(Unavailable(f"the store has not answered for {STALL_SECONDS:g} seconds"))

    def drain(self) -> None:
        """The server is stopping, so from now on the spans of a stalled write are refused too."""
        self._is_draining = True

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        while self._thread.is_alive() and not self._is_stalled():
            self._thread.join(_LINGER_SECONDS)
        self.tend()

    def _take_senders(self) -> list[Done | None]:
        with self._changed:
            senders, self._being_written = self._being_written, []
        return senders

    def _is_stalled(self) -> bool:
        since = self._writing_since
        return since is not None and time.monotonic() - since > STALL_SECONDS

    def _owe(self, group: list[Rows]) -> None:
        with self._changed:
            for rows in group:
                self._owed["aliases"].extend(rows.aliases)
                self._owed["findings"].extend(rows.findings)

    def _run(self) -> None:
        closing = False
        while not closing:
            with self._changed:
                retry = _RETRY_SECONDS if any(self._owed.values()) else None
                self._changed.wait_for(lambda: self._waiting or self._closing, retry)
                self._changed.wait_for(lambda: self._is_enough or self._closing, _LINGER_SECONDS)
                group, self._waiting, self._waiting_spans = self._waiting, [], 0
                closing, self._is_enough = self._closing, False
                self._being_written = [done for _, done in group]
            self._writing_since = time.monotonic()
            failure = self._try_commit([rows for rows, _ in group])
            self._writing_since = None
            for done in filter(None, self._take_senders()):
                done(failure)

    def _try_commit(self, group: list[Rows]) -> Unavailable | None:
        try:
            self._commit(group)
        except Exception as error:
            if not self._failed:
                logger.error("Spans cannot be stored, and senders are told to retry: %s", brief(error))
            self._failed = True
            self._contexts.clear()
            return Unavailable(f"the spans could not be stored: {brief(error)}")
        return None

    def _commit(self, group: list[Rows]) -> None:
        self._owe(group)
        spans = [row for rows in group for row in rows.spans]
        has_rows = bool(spans) or any(self._owed.values())
        new_chunks = self.chunker.move(spans)
        self._insert("chunks", list(new_chunks.values()))
        self.chunker.note_stored(new_chunks)
        for table, owed in self._owed.items():
            with self._changed:
                rows = list(owed)
            self._insert(table, rows)
            with self._changed:
                for _ in rows:
                    owed.popleft()
        self._insert("spans", spans)
        if has_rows and self._failed:
            logger.warning("Spans are being stored again.")
            self._failed = False

    def _insert(self, table: str, rows: list[Row]) -> None:
        if not rows:
            return
        right_of_way.give_way()
        client = self._clients.for_writing()
        if table not in self._contexts:
            self._contexts[table] = client.create_insert_context(table, COLUMNS[table])
        client.insert(data=rows, context=self._contexts[table])
        self.on_stored({row[0] for row in rows})
