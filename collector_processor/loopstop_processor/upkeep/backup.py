"""A backup is one ZIP file: the control file, each table as tab-separated rows, and a manifest.

It is made by plain queries, so it serves the embedded engine and a server alike, and moves data between them.
"""

import io
import tempfile
import zipfile
from collections.abc import Generator, Iterator
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import IO, cast

from clickhouse_connect.driver.binding import quote_identifier
from clickhouse_connect.driver.client import Client

from loopstop_processor.control_file import ControlFile
from loopstop_processor.data_folder import CONTROL_FILE
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store import schema
from loopstop_processor.store.clients import Clients
from loopstop_processor.store.database import brief
from loopstop_processor.upkeep import retention
from loopstop_processor.upkeep.manifest import FAILURE, MANIFEST, Manifest

# The writer goes on meanwhile. Against its order, each table is read after those whose rows need it.
TABLES = ("sessions", "examinations", "postmortems", "spans", "findings", "aliases", "chunks")
_PIECE_BYTES = 1 << 20


class _Outlet(io.RawIOBase):
    """Takes what the archive writes, until it is fetched."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, piece: bytes) -> int:  # type: ignore[override]
        self._pieces.append(bytes(piece))
        return len(piece)

    def fetch(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


def backup(clients: Clients, control_file: ControlFile) -> Generator[bytes, None, None]:
    """The file, in pieces. Only the first raises Unavailable: a later failure is told in the file."""
    outlet = _Outlet()
    with clients.for_long_work() as client:
        manifest = Manifest(
            loopstop=version("loopstop"),
            began_at=datetime.now(UTC),
            store_schema=schema.version_of(client),
            retention_days=retention.recorded(client)[0].days,
            rows={},
        )
        yield b""
        with zipfile.ZipFile(outlet, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            try:
                # First, so that a deletion which is half done in the tables is finished after a restore.
                for _ in _add_control_file(archive, control_file):
                    yield outlet.fetch()
                for table in TABLES:
                    manifest.rows[table] = 0
                    for piece in _add_table(archive, client, table):
                        manifest.rows[table] += piece.count(b"\n")
                        yield outlet.fetch()
            except Exception as error:
                archive.writestr(FAILURE, brief(error))
            else:
                archive.writestr(MANIFEST, manifest.model_dump_json(indent=2))
        yield outlet.fetch()


def _add_control_file(archive: zipfile.ZipFile, control_file: ControlFile) -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        control_file.copy_to(copy := Path(folder, CONTROL_FILE))
        with copy.open("rb") as source:
            yield from _add(archive, CONTROL_FILE, source)


def _add_table(archive: zipfile.ZipFile, client: Client, table: str) -> Iterator[bytes]:
    query = f"SELECT * FROM {quote_identifier(table)} SETTINGS max_threads = 1, max_block_size = 4096"
    with client.raw_stream(query, fmt="TabSeparated") as source:
        yield from _add(archive, f"{table}.tsv", cast(IO[bytes], source))


def _add(archive: zipfile.ZipFile, name: str, source: IO[bytes]) -> Iterator[bytes]:
    with archive.open(name, "w", force_zip64=True) as member:
        for piece in iter(partial(source.read, _PIECE_BYTES), b""):
            right_of_way.give_way()
            member.write(piece)
            yield piece
