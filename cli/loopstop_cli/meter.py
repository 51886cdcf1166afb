"""One line that shows how far long work has come."""

import shutil
import sys
import time
from typing import Self

import typer

from loopstop_cli.terminal import complain
from loopstop_detection.text import printable

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1


class Meter:
    """Writes to standard error, and only if that is a terminal. Other output goes through it too."""

    def __init__(self) -> None:
        self._is_on = sys.stderr.isatty()
        self._is_drawn = False
        self._due = time.monotonic() + _QUIET_SECONDS

    def show(self, doing: str, share: float | None = None) -> None:
        if self._is_on and time.monotonic() >= self._due:
            line = printable(doing if share is None else f"{share:4.0%} {doing}")
            # A line that wrapped could not be drawn over.
            print(
                f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}",
                end="",
                file=sys.stderr,
                flush=True,
            )
            self._is_drawn, self._due = True, time.monotonic() + _REDRAW_SECONDS

    def clear(self) -> None:
        if self._is_drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_drawn = False

    def echo(self, text: str | bytes, nl: bool = True) -> None:
        self.clear()
        typer.echo(text, nl=nl)

    def complain(self, message: str) -> None:
        self.clear()
        complain(message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()
