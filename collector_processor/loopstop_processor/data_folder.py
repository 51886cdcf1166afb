"""The folder that holds one server's data."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from loopstop_processor.errors import CannotStart

CONTROL_FILE = "orders.sqlite3"
ENGINE = "clickhouse"
# It is there while a restore runs.
UNFINISHED = "restoring"


def default_folder() -> Path:
    return platformdirs.user_data_path("loopstop")


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keep other servers out. The kernel drops the lock with the process, so a crash leaves none behind."""
    try:
        # Prompts and tool results will lie here.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("a+", encoding="utf-8")
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise CannotStart(f"cannot keep data in {folder}: {cause}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise CannotStart(
                f"the data folder {folder} is held by another Loopstop server (process {lock.read()}); "
                "stop that one, or choose another folder with --data"
            ) from None
        if (folder / UNFINISHED).exists():
            raise CannotStart(f"a restore into {folder} was not finished: restore again, into a new folder")
        lock.truncate(0)
        lock.write(str(os.getpid()))
        lock.flush()
        yield


@contextmanager
def scratch(folder: Path) -> Iterator[None]:
    """Keep this process's temporary files in a folder that is held, and remove those that a crash left.

    Each insert into the embedded engine passes through one, with its spans in the clear.
    """
    own, before = folder / "scratch", tempfile.tempdir
    shutil.rmtree(own, ignore_errors=True)
    try:
        own.mkdir(exist_ok=True)
    except OSError as error:
        raise CannotStart(f"cannot keep data in {folder}: {error.strerror}") from None
    tempfile.tempdir = str(own)
    try:
        yield
    finally:
        tempfile.tempdir = before
        shutil.rmtree(own, ignore_errors=True)
