"""Connecting to ClickHouse and bringing its schema up to date."""

import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from urllib.parse import unquote, urlsplit

import clickhouse_connect
from clickhouse_connect.driver.binding import quote_identifier
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError, DatabaseError, ProgrammingError

from loopstop_detection.text import printable
from loopstop_processor.errors import CannotStart, Unavailable

_DEFAULT_NAME = "loopstop"
_SCHEMES = ("http", "https", "clickhouse", "clickhousedb", "chdb")
# ClickHouse's codes for a read-only account, a refused user, password or address, and a missing grant.
_REFUSALS = (164, 192, 193, 194, 195, 497, 516)


@dataclass(frozen=True)
class Database:
    """A server if there is a DSN, else the embedded engine in `folder`."""

    folder: Path
    dsn: str | None = None

    @property
    def is_embedded(self) -> bool:
        return self.dsn is None or self.dsn.startswith("chdb:")

    def open(self) -> tuple[Client, Client]:
        """Create the database if it is new, apply the migrations that it lacks, and return two clients.

        Raises Unavailable if waiting may help, and else CannotStart.
        """
        if self.dsn is None and "?" in str(self.folder.resolve()):
            # The engine would take the rest for options, and put the data somewhere else.
            raise CannotStart(f"the embedded ClickHouse cannot use a path with a '?' in it: {self.folder}")
        try:
            if self.dsn is not None and urlsplit(self.dsn).scheme not in _SCHEMES:
                raise ValueError("a DSN looks like http://user:password@host:8123/database")
            with self._connect("system") as client:
                name = quote_identifier(self._name)
                # Asking first spares an account that may use its database but not create one.
                if not client.command(f"EXISTS DATABASE {name}"):
                    client.command(f"CREATE DATABASE IF NOT EXISTS {name}")
                # Opened before the first is closed, or the embedded engine would stop and start again.
                prepared = self._connect(self._name)
            _migrate(prepared)
            return prepared, self._connect(self._name)
        except (ClickHouseError, ValueError) as error:
            failure = Unavailable if not self.is_embedded and _may_pass(error) else CannotStart
            raise failure(f"cannot use {self}: {brief(error)}") from None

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

    def _connect(self, name: str) -> Client:
        if self.dsn is None:
            return clickhouse_connect.get_client(interface="chdb", path=str(self.folder), database=name)
        if self.dsn.startswith("chdb:"):
            return clickhouse_connect.get_client(dsn=self.dsn, database=name)
        return clickhouse_connect.get_client(
            dsn=self.dsn,
            database=name,
            secure=self.dsn.startswith("https:"),
            autogenerate_session_id=False,
        )


def brief(error: Exception) -> str:
    return printable(str(error).strip().split("\n")[0], 300)


def _may_pass(error: Exception) -> bool:
    """In doubt it may, since refusing to start leaves a fleet with no kill switch."""
    if not isinstance(error, DatabaseError) or isinstance(error, ProgrammingError):
        return False
    return error.code not in _REFUSALS and not re.search(r"received HTTP status 4(?!08|29)", str(error))


def _migrate(client: Client) -> None:
    files = sorted(resources.files(__package__).joinpath("migrations").iterdir(), key=lambda file: file.name)
    client.command(
        "CREATE TABLE IF NOT EXISTS migrations (number UInt32, applied_at DateTime DEFAULT now()) "
        "ENGINE = MergeTree ORDER BY number"
    )
    applied = client.query("SELECT max(number) FROM migrations").result_rows[0][0]
    if applied > len(files):
        raise ValueError(f"a newer Loopstop wrote it (schema {applied}); upgrade to open it")
    # ClickHouse has no transactions, so every statement must be safe to run again after a crash.
    for number, file in enumerate(files[applied:], start=applied + 1):
        script = re.sub(r"(?m)^--.*\n", "", file.read_text(encoding="utf-8"))
        for statement in filter(str.strip, script.split(";\n")):
            client.command(statement)
        client.insert("migrations", [[number]], column_names=["number"])
