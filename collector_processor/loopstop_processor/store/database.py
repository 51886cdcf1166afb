"""Connecting to ClickHouse, embedded or on a server."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import clickhouse_connect
from clickhouse_connect.driver.binding import quote_identifier
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError, DatabaseError, ProgrammingError

from loopstop_detection.text import printable
from loopstop_processor.errors import CannotStart, Unavailable
from loopstop_processor.store import embedded, schema

_DEFAULT_NAME = "loopstop"
_SCHEMES = ("http", "https", "clickhouse", "clickhousedb", "chdb")
# ClickHouse's codes for a read-only account, a refused user, password or address, and a missing grant.
_REFUSALS = (164, 192, 193, 194, 195, 497, 516)
# A query that is at work reports its progress. The driver would wait five minutes on a dead connection.
_SILENCE_SECONDS = 60
_ON_A_SERVER = {
    # Whatever the account's profile says: an export is answered, and leaves the queue, once it is stored.
    "wait_for_async_insert": 1,
    # A replica that is down takes up a change of the tables when it returns.
    "distributed_ddl_output_mode": "none_only_active",
}


@dataclass(frozen=True)
class Database:
    """A server if there is a DSN, else the embedded engine in `folder`."""

    folder: Path
    dsn: str | None = None

    @property
    def is_embedded(self) -> bool:
        return self.dsn is None or self.dsn.startswith("chdb:")

    def open(self) -> tuple[Client, Client]:
        """Apply the migrations that the database lacks, and return a client to read with and one to write.

        Raises Unavailable if waiting may help, and else CannotStart.
        """
        with self._explained(), ExitStack() as on_failure:
            writing = on_failure.enter_context(self.create())
            schema.migrate(writing)
            reading = self.connect()
            on_failure.pop_all()
        return reading, writing

    def create(self) -> Client:
        """Create the database if it is new, with no tables. Raises as `open` does."""
        if self.dsn is None and "?" in str(self.folder.resolve()):
            # The engine would take the rest for options, and put the data somewhere else.
            raise CannotStart(f"the embedded ClickHouse cannot use a path with a '?' in it: {self.folder}")
        with self._explained():
            if self.dsn is None:
                schema.claim(self.folder)
            elif urlsplit(self.dsn).scheme not in _SCHEMES:
                raise ValueError("a DSN looks like http://user:password@host:8123/database")
            with self._connect("system") as client:
                name = quote_identifier(self._name)
                # Asking first spares an account that may use its database but not create one.
                if not client.command(f"EXISTS DATABASE {name}"):
                    client.command(f"CREATE DATABASE IF NOT EXISTS {name}")
                # Opened before the first is closed, or the embedded engine would stop and start again.
                return self._connect(self._name)

    def connect(self) -> Client:
        """One more client of a database that is open. In this process, its queries have bounded memory."""
        return self._connect(self._name, embedded.QUERY_SETTINGS)

    def __str__(self) -> str:
        if self.dsn is None:
            return f"embedded ClickHouse in {self.folder}"
        return (
            f"ClickHouse at {re.sub(r'(?<=//).*@|[?].*', '', self.dsn) if '//' in self.dsn else 'that DSN'}"
        )

    @property
    def _name(self) -> str:
        parts = urlsplit(self.dsn or "")
        return (parts.scheme != "chdb" and unquote(parts.path.strip("/"))) or _DEFAULT_NAME

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (ClickHouseError, ValueError, OSError) as error:
            failure = Unavailable if not self.is_embedded and _may_pass(error) else CannotStart
            raise failure(f"cannot use {self}: {brief(error)}") from None

    def _connect(self, name: str, if_embedded: dict[str, int] | None = None) -> Client:
        if self.dsn is None or self.is_embedded:
            return clickhouse_connect.get_client(
                interface="chdb",
                dsn=self.dsn,
                path=None if self.dsn else str(self.folder),
                database=name,
                chdb_options=embedded.OPTIONS,
                settings=dict(if_embedded or {}),
            )
        return clickhouse_connect.get_client(
            dsn=self.dsn,
            database=name,
            secure=self.dsn.startswith("https:"),
            autogenerate_session_id=False,
            send_receive_timeout=_SILENCE_SECONDS,
            settings=dict(_ON_A_SERVER),
        )


def brief(error: Exception) -> str:
    return printable(str(error).strip().split("\n")[0], 300)


def _may_pass(error: Exception) -> bool:
    """In doubt it may, since refusing to start leaves a fleet with no kill switch."""
    if not isinstance(error, DatabaseError) or isinstance(error, ProgrammingError):
        return False
    return error.code not in _REFUSALS and not re.search(r"received HTTP status 4(?!08|29)", str(error))
