"""Opening the store, without letting its absence keep the kill switch from starting."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from loopstop_processor.errors import CannotStart, Unavailable
from loopstop_processor.store.database import Database, brief

logger = logging.getLogger("loopstop.store")

_START_SECONDS = 3.0
_RETRY_SECONDS = 1.0


class Clients:
    """One each for queries, the writer and returning sessions, since calls on one client take turns."""

    def __init__(self, database: Database) -> None:
        """Raises CannotStart for a store that can never work. One that is away is tried until it is back."""
        self._database = database
        self._open: tuple[Client, ...] | None = None
        self._trouble: Exception = Unavailable(f"{database} has not answered")
        self._tried = threading.Event()
        self._closed = threading.Event()
        if database.is_embedded:
            self._open = *database.open(), database.connect()
            return
        # A daemon, since a server that hangs holds it for minutes.
        threading.Thread(target=self._keep_trying, name="loopstop-store", daemon=True).start()
        self._tried.wait(_START_SECONDS)
        if isinstance(self._trouble, CannotStart):
            self.close()
            raise self._trouble
        if not self._open:
            logger.error("Orders work, but spans are refused until the store is back: %s", self._trouble)

    @property
    def are_open(self) -> bool:
        return self._open is not None

    def for_reading(self) -> Client:
        return self._all()[0]

    def for_writing(self) -> Client:
        return self._all()[1]

    def for_recalling(self) -> Client:
        return self._all()[2]

    @contextmanager
    def for_long_work(self) -> Iterator[Client]:
        """A client that nobody else waits for. Raises Unavailable, for its failures too."""
        self._all()
        try:
            with self._database.connect() as client:
                yield client
        except ClickHouseError as error:
            raise Unavailable(f"the store has failed: {brief(error)}") from error

    def close(self) -> None:
        self._closed.set()
        for client in self._open or ():
            client.close()

    def _all(self) -> tuple[Client, ...]:
        if not self._open:
            raise Unavailable(str(self._trouble))
        return self._open

    def _keep_trying(self) -> None:
        while not self._open and not self._closed.is_set():
            try:
                self._open = *self._database.open(), self._database.connect()
            except Exception as error:
                # Even a wrong password ends nothing by now: agents rely on this process.
                if self._tried.is_set() and type(error) is not type(self._trouble):
                    logger.error("The store has answered, but %s", error)
                self._trouble = error
            else:
                if self._tried.is_set():
                    logger.warning("The store is back.")
            self._tried.set()
            self._closed.wait(_RETRY_SECONDS)
