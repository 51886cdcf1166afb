"""The SQLite file that holds all that the kill switch must not forget."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from loopstop_processor.errors import CannotStart, Unavailable
from loopstop_processor.right_of_way import right_of_way

# Append only: a file's `user_version` says how many of these it has had.
_MIGRATIONS = (
    """
    CREATE TABLE orders (id TEXT PRIMARY KEY, session TEXT, body TEXT NOT NULL, released_at TEXT);
    CREATE INDEX orders_by_session ON orders (session);
    CREATE TABLE acknowledgements (
        order_id TEXT NOT NULL, state TEXT NOT NULL, process TEXT NOT NULL, service TEXT NOT NULL,
        session TEXT NOT NULL, at TEXT NOT NULL, PRIMARY KEY (order_id, state, process, session)
    );
    CREATE INDEX acknowledgements_by_session ON acknowledgements (session);
    CREATE TABLE audit (
        at TEXT NOT NULL, action TEXT NOT NULL, order_id TEXT NOT NULL, author TEXT NOT NULL,
        reason TEXT NOT NULL
    );
    """,
    """
    ALTER TABLE audit ADD COLUMN detail TEXT NOT NULL DEFAULT '';
    ALTER TABLE acknowledgements ADD COLUMN clock_ns INTEGER NOT NULL DEFAULT 0;
    """,
    """
    CREATE TABLE spend (account TEXT PRIMARY KEY, at REAL NOT NULL, hour BLOB NOT NULL, day BLOB NOT NULL);
    CREATE INDEX spend_by_time ON spend (at);
    """,
    """
    CREATE TABLE policies (
        version INTEGER PRIMARY KEY, at TEXT NOT NULL, source TEXT NOT NULL, author TEXT NOT NULL,
        reason TEXT NOT NULL, hash TEXT NOT NULL, changes TEXT NOT NULL, text TEXT NOT NULL
    );
    CREATE TABLE given_policy (name TEXT NOT NULL, text TEXT NOT NULL, inode TEXT NOT NULL);
    """,
    """
    CREATE TABLE deletions (
        id TEXT PRIMARY KEY, at TEXT NOT NULL, session TEXT, user TEXT, author TEXT NOT NULL,
        reason TEXT NOT NULL, sessions INTEGER NOT NULL, spans INTEGER NOT NULL, done_at TEXT,
        until_ms INTEGER NOT NULL, names TEXT NOT NULL
    );
    """,
)


def check_schema(path: Path) -> None:
    """Raises CannotStart if a newer Loopstop wrote the file. This changes neither the file nor its log."""
    if not path.exists():
        return
    # Any other connection would make a log if there is none, or fold one that a crash left into the file.
    mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
    except sqlite3.Error as error:
        raise CannotStart(f"cannot open the orders in {path}: {error}") from None
    if version > len(_MIGRATIONS):
        raise CannotStart(f"{path} was written by a newer Loopstop (schema {version}); upgrade to open it")


class ControlFile:
    """Safe to share between threads."""

    def __init__(self, path: Path) -> None:
        check_schema(path)
        self._path = path
        self._lock = threading.Lock()
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            self._migrate()
        except sqlite3.Error as error:
            raise CannotStart(f"cannot open the orders in {path}: {error}") from None

    @contextmanager
    def held(self) -> Iterator[sqlite3.Connection]:
        """The connection, for this thread alone. `with` on it makes a transaction. Raises Unavailable."""
        with right_of_way, self._lock:
            try:
                yield self._db
            except sqlite3.DatabaseError as error:
                raise Unavailable(f"the orders cannot be read or written: {error}") from error

    def copy_to(self, target: Path) -> None:
        """One moment's state. It is read through a connection of its own, so no order waits."""
        with closing(sqlite3.connect(self._path)) as db, closing(sqlite3.connect(target)) as copy:
            db.backup(copy)

    def empty_log(self) -> bool:
        """Rid the disk of the earlier states of rows. Returns False if a reader still needs them."""
        with self.held(), closing(sqlite3.connect(self._path, timeout=0)) as db:
            return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _migrate(self) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute("PRAGMA secure_delete = ON")
        for number, script in enumerate(_MIGRATIONS[version:], start=version + 1):
            self._db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
