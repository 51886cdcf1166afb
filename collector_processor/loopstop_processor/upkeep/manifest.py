"""What a backup says of itself, and checking that one is whole. This needs nothing of the server."""

import zipfile
import zlib
from pathlib import Path

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from loopstop_detection.text import printable

MANIFEST = "manifest.json"
# In place of the manifest, with the cause.
FAILURE = "failure.txt"


class BadBackup(ValueError):
    """The message goes after the file's name."""


class Manifest(BaseModel):
    loopstop: str
    began_at: AwareDatetime
    store_schema: int = Field(ge=1)
    retention_days: int | None
    rows: dict[str, int]


def checked(path: Path) -> Manifest:
    """Reads the whole file, against its checksums. Raises BadBackup."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = set(archive.namelist())
            if FAILURE in names:
                raise BadBackup(f"was not finished: {printable(archive.read(FAILURE).decode(), 300)}")
            if MANIFEST not in names:
                raise BadBackup("is not a Loopstop backup: it has no manifest")
            if damaged := archive.testzip():
                raise BadBackup(f"is damaged in {printable(damaged, 80)}")
            manifest = Manifest.model_validate_json(archive.read(MANIFEST))
    except OSError as error:
        raise BadBackup(f"cannot be read: {error.strerror}") from None
    except ValidationError:
        raise BadBackup("has a manifest that this Loopstop cannot read") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError):
        raise BadBackup("is damaged, cut short, or not a Loopstop backup") from None
    if missing := {"orders.sqlite3", *(f"{table}.tsv" for table in manifest.rows)} - names:
        raise BadBackup(f"lacks {printable(min(missing), 80)}")
    return manifest
