"""`loopstop backup` and `loopstop restore`."""

import logging
import os
import tempfile
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from loopstop_cli.remote import Url, client_for, failure_of, local_time
from loopstop_cli.terminal import Failure, plural, require_server_extra

if TYPE_CHECKING:
    from loopstop_processor.upkeep.manifest import Manifest

_SILENCE_SECONDS = 300
_PIECE_BYTES = 1 << 20


def backup(file: Annotated[Path, typer.Argument(help="The ZIP file to make.")], url: Url = None) -> None:
    """Copy a running server's spans, orders, policies and audit log into one file."""
    from loopstop_processor.upkeep.manifest import BadBackup, checked

    if os.path.lexists(file):
        raise Failure(f"{file} exists, and a backup overwrites nothing")
    try:
        # It is for its owner's eyes alone, and gets its name only once it is known to be whole.
        with tempfile.TemporaryDirectory(prefix=".loopstop-backup-", dir=file.parent) as folder:
            (partial := Path(folder, "partial")).touch(0o600)
            with partial.open("wb") as copy:
                _download(url, copy)
                copy.flush()
                os.fsync(copy.fileno())
            manifest = checked(partial)
            partial.rename(file)
    except BadBackup as error:
        raise Failure(f"the backup {error}") from None
    except OSError as error:
        raise Failure(f"cannot write {file}: {error.strerror}") from None
    print(
        f"Saved {_spans(manifest)}, the orders and the audit log in {file} ({file.stat().st_size:,} bytes)."
    )


def restore(
    file: Annotated[Path, typer.Argument(help="What `loopstop backup` made.")],
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder. [default: your data folder]")
    ] = None,
    clickhouse: Annotated[
        str | None,
        typer.Option(metavar="DSN", envvar="LOOPSTOP_CLICKHOUSE", help="A new or empty database for spans."),
    ] = None,
) -> None:
    """Make a data folder from a backup, for `loopstop serve`. It overwrites nothing."""
    require_server_extra("restore", ["clickhouse_connect", "platformdirs", *([] if clickhouse else ["chdb"])])

    from loopstop_processor.data_folder import default_folder
    from loopstop_processor.errors import CannotStart, Unavailable
    from loopstop_processor.upkeep.manifest import BadBackup
    from loopstop_processor.upkeep.restore import restore

    # The driver logs, with a traceback, the same failures that it raises and we report.
    for name in ("clickhouse_connect", "urllib3"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    folder = (data or default_folder()).absolute()
    try:
        manifest = restore(file, folder, clickhouse)
    except BadBackup as error:
        raise Failure(f"{file} {error}") from None
    except (CannotStart, Unavailable) as error:
        raise Failure(str(error)) from None
    made = local_time(manifest.began_at.isoformat())
    print(f"Restored {_spans(manifest)}, the orders and the audit log of {made} into {folder}.")
    if days := manifest.retention_days:
        print(f"Retention is off, so that none of it expires. To have it as before: --retention {days}d")


def _download(url: str | None, copy: IO[bytes]) -> None:
    import requests

    from loopstop._internal.client import ServerError

    try:
        with client_for(url).request("POST", "/api/v1/backups", _SILENCE_SECONDS, stream=True) as response:
            copy.writelines(response.iter_content(_PIECE_BYTES))
    except ServerError as error:
        raise failure_of(error) from None
    except requests.RequestException:
        raise Failure("the server broke off the backup, and nothing was saved") from None


def _spans(manifest: "Manifest") -> str:
    return plural(manifest.rows.get("spans", 0), "span")
