"""Making a data folder from a backup. It writes only where there is nothing."""

import os
import shutil
import tempfile
import zipfile
from pathlib import Path

from clickhouse_connect.driver.binding import quote_identifier
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from loopstop_processor import data_folder
from loopstop_processor.control_file import check_schema
from loopstop_processor.data_folder import CONTROL_FILE, ENGINE, UNFINISHED
from loopstop_processor.errors import CannotStart
from loopstop_processor.store import schema
from loopstop_processor.store.database import Database, brief
from loopstop_processor.upkeep.manifest import BadBackup, Manifest, checked

_INSERT_BYTES = 32 << 20
_AS_WRITTEN = {
    "date_time_input_format": "basic",
    "input_format_tsv_detect_header": 0,
    "max_partitions_per_insert_block": 0,
}
# A volume has the first, and a restore that was refused leaves the second.
_NO_DATA = {"lost+found", "lock"}


def restore(path: Path, folder: Path, dsn: str | None) -> Manifest:
    """Raises BadBackup, CannotStart or Unavailable. Retention is left off, or an old backup would expire."""
    _refuse_unless_empty(folder)
    manifest = checked(path)
    if manifest.store_schema > schema.LATEST:
        raise BadBackup(f"is from a newer Loopstop (schema {manifest.store_schema}); upgrade to restore it")
    database = Database(folder / ENGINE, dsn)
    with data_folder.held(folder), zipfile.ZipFile(path) as archive:
        _refuse_unless_empty(folder)
        try:
            with data_folder.scratch(folder):
                _fill(archive, manifest, folder, database)
        except (ClickHouseError, OSError) as error:
            raise CannotStart(f"the restore failed: {brief(error)}") from None
    return manifest


def _refuse_unless_empty(folder: Path) -> None:
    if folder.is_dir() and {one.name for one in folder.iterdir()} - _NO_DATA:
        raise CannotStart(f"{folder} is not empty, and a restore overwrites nothing: choose a new folder")


def _fill(archive: zipfile.ZipFile, manifest: Manifest, folder: Path, database: Database) -> None:
    orders = Path(tempfile.gettempdir(), CONTROL_FILE)
    with archive.open(CONTROL_FILE) as source, orders.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    check_schema(orders)
    with database.create() as client:
        if client.query("SHOW TABLES").result_rows:
            raise CannotStart(f"{database} has tables, and a restore overwrites nothing: name a new database")
        (folder / UNFINISHED).touch()
        # The rows fit the schema that they were read from, and are then migrated like any others.
        schema.migrate(client, to=manifest.store_schema)
        for table in manifest.rows:
            _insert(archive, client, table)
        schema.migrate(client)
    orders.rename(folder / CONTROL_FILE)
    os.sync()
    (folder / UNFINISHED).unlink()


def _insert(archive: zipfile.ZipFile, client: Client, table: str) -> None:
    with archive.open(f"{table}.tsv") as source:
        while rows := source.read(_INSERT_BYTES) + source.readline():
            client.raw_insert(quote_identifier(table), None, rows, _AS_WRITTEN, "TabSeparated")
