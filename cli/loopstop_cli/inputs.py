"""The files, folders and standard input that a command was given."""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from loopstop_cli.meter import Meter
from loopstop_cli.terminal import plural
from loopstop_processor.errors import BadTrace, NoTrace
from loopstop_processor.otlp.batch import Received
from loopstop_processor.otlp.files import pieces

T = TypeVar("T")

STANDARD_INPUT = Path("-")
_STRAYS_NAMED = 3


class Inputs:
    """Says what it cannot read, and goes on to the rest."""

    def __init__(self, paths: list[Path], meter: Meter, if_name: str = "") -> None:
        """`if_name` is advice for a missing path that looks like a bare name."""
        self._if_name = if_name
        self.any_unreadable = False
        self._paths = paths
        self._meter = meter

    def read(self, convert: Callable[[Received], T]) -> Iterator[T]:
        """Each span, converted. A file that turns out to be unreadable gives none."""
        for path in self._paths:
            if path != STANDARD_INPUT and os.path.isdir(path):  # noqa: PTH112  Path's raises if it is denied.
                yield from self._folder(path, convert)
                continue
            try:
                yield from self._file(path, convert)
            except BadTrace as error:
                is_name = path != STANDARD_INPUT and str(path) == path.stem and not os.path.lexists(path)
                self._refuse(path, f"{error}{self._if_name * is_name}")

    def _folder(self, folder: Path, convert: Callable[[Received], T]) -> Iterator[T]:
        files, strays = list(self._files_in(folder)), []
        for index, path in enumerate(files):
            try:
                yield from self._file(path, convert, index, len(files))
            except NoTrace:
                strays.append(str(path.relative_to(folder)))
            except BadTrace as error:
                self._refuse(path, error)
        if len(strays) == len(files):
            self._refuse(folder, "no file in it holds OTLP traces")
        elif strays:
            named = ", ".join(strays[:_STRAYS_NAMED]) + ", ..." * (len(strays) > _STRAYS_NAMED)
            self._meter.complain(
                f"{folder}: passed over {plural(len(strays), 'file')} with no traces: {named}"
            )

    def _files_in(self, folder: Path) -> Iterator[Path]:
        def refuse(error: OSError) -> None:
            self._refuse(Path(error.filename), str(error.strerror).lower())

        for parent, folders, names in os.walk(folder, onerror=refuse):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
            # Reading a pipe that lies in a folder would never end.
            yield from filter(os.path.isfile, paths)

    def _file(self, path: Path, convert: Callable[[Received], T], index: int = 0, among: int = 1) -> list[T]:
        read = sys.stdin.buffer.read if path == STANDARD_INPUT else path.read_bytes
        converted: list[T] = []
        for batch, share in pieces(read, lambda warning: self._meter.complain(f"{_named(path)}: {warning}")):
            converted += map(convert, batch.spans)
            self._meter.show(f"Reading {_named(path)}", (index + share) / among)
        return converted

    def _refuse(self, path: Path, cause: object) -> None:
        self.any_unreadable = True
        self._meter.complain(f"cannot read {_named(path)}: {cause}")


def _named(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)
