"""What the commands share: their way of failing, of showing tables, and their common options."""

import json
import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopstop_detection.text import printable

if TYPE_CHECKING:
    from loopstop_detection.policy import Policy

PolicyOption = Annotated[
    str,
    typer.Option("--policy", envvar="LOOPSTOP_POLICY", metavar="NAME|FILE", help="A preset or a TOML file."),
]

PathsArgument = Annotated[list[Path] | None, typer.Argument(metavar="[FILE|FOLDER|-]...", show_default=False)]

SERVER_MODULES = (
    "fastapi",
    "uvicorn",
    "grpc",
    "clickhouse_connect",
    "chdb",
    "platformdirs",
    "prometheus_client",
)


class Failure(Exception):
    """Ends the command with one line, and no traceback."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def complain(message: str) -> None:
    print(f"loopstop: {printable(message)}", file=sys.stderr)


def chosen_policy(name_or_file: str) -> "Policy":
    from loopstop._internal.settings import load_policy

    try:
        return load_policy(name_or_file)
    except ValueError as error:
        raise Failure(str(error)) from None


def require_server_extra(command: str, modules: Iterable[str]) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise Failure(
            f"`{command}` needs the [server] extra ({missing[0]} is not installed). "
            f"In a clone of Loopstop, run: {sys.executable} -m pip install '.[server]'"
        )


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading == headings[0])
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # Piped output is for `grep` and `cut`, so its rows are not wrapped.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def show_json(value: object) -> None:
    # One line of ASCII, so that no text from a trace can act on a terminal.
    print(json.dumps(value).replace("\x7f", "\\u007f"), flush=True)


def plural(number: int, noun: str, nouns: str = "") -> str:
    return f"{number:,} {noun if number == 1 else nouns or noun + 's'}"
