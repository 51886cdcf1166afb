"""`loopstop analyze`."""

import json
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopstop_cli.terminal import PolicyOption, chosen_policy, complain, plural

if TYPE_CHECKING:
    from loopstop_detection.step import Step


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"
    HTML = "html"


def analyze(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", show_default=False)],
    policy: PolicyOption = "default",
    output: Annotated[
        Format, typer.Option("--format", help="jsonl gives one report a line, and html one file.")
    ] = Format.TEXT,
) -> None:
    """Report on each session in OTLP trace files: protobuf, JSON or JSON Lines, gzipped or not.

    Exits with 0 whatever it finds, and with 1 if a file could not be read.
    """
    from loopstop_cli.postmortem_text import COLOURS, describe
    from loopstop_detection import replay
    from loopstop_detection.postmortem import post_mortem

    rules = chosen_policy(policy)
    unreadable: list[Path] = []
    verdicts: Counter[str] = Counter()
    sessions = replay.by_session(_steps(files, unreadable)).items()
    if output is Format.HTML and sessions:
        from loopstop_dashboards.report import stand_alone

        typer.echo(stand_alone(post_mortem(name, steps, rules) for name, steps in sessions).encode())
    for name, steps in sessions:
        if output is Format.JSONL:
            # In ASCII, so that no control character from a trace reaches a terminal.
            typer.echo(json.dumps(replay.report(name, steps, rules).model_dump(mode="json")))
        elif output is Format.TEXT:
            found = post_mortem(name, steps, rules)
            verdicts[found.report.verdict] += 1
            typer.echo("\n".join(describe(found)) + "\n")
    if output is Format.TEXT and verdicts.total() > 1:
        shares = ", ".join(f"{verdicts[verdict]:,} {verdict}" for verdict in COLOURS if verdicts[verdict])
        typer.echo(f"{plural(verdicts.total(), 'session')}: {shares}")
    if unreadable:
        raise typer.Exit(1)


def _steps(files: list[Path], unreadable: list[Path]) -> Iterator["Step"]:
    from loopstop_detection.dialects import read_step
    from loopstop_processor.errors import BadTrace
    from loopstop_processor.otlp.files import read_file

    for path in files:
        warnings: list[str] = []
        try:
            yield from (read_step(received.span) for received in read_file(path, warnings.append).spans)
        except BadTrace as error:
            unreadable.append(path)
            complain(f"cannot read {path}: {error}")
        for warning in warnings:
            complain(f"{path}: {warning}")
