"""Keeps the journal from growing with confirmations, which are most of it. Nodes keep their copies."""

import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from loopstop_processor.cluster.deletions import DeletionNames, Unconfirmed
from loopstop_processor.cluster.log import Log
from loopstop_processor.errors import Unavailable
from loopstop_processor.order_book import Heard
from loopstop_processor.upkeep.deletion_book import DeletionBook

KEPT = timedelta(days=7)
_SWEEP_SECONDS = 600


class Sweeper:
    """Every node sweeps: what another has erased is not found again."""

    def __init__(self, log: Log, deletions: DeletionBook) -> None:
        self._log, self._deletions = log, deletions
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="loopstop-sweeper", daemon=True)
        self._thread.start()

    def sweep(self, before: datetime) -> None:
        """Raises Unavailable."""
        # In this order, so that no confirmation outlasts the change that deleted it.
        kinds = (Heard,) if self._deletions.next_due() else (Heard, Unconfirmed, DeletionNames)
        for kind in kinds:
            for entry in self._log.read(0, self._log.extent().last, f"{kind.__name__}.>"):
                if entry.at >= before or self._closed.is_set():
                    break
                self._log.erase(entry.revision)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            with suppress(Unavailable):
                self.sweep(datetime.now(UTC) - KEPT)
