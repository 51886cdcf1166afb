"""`loopstop analyze`."""

import json
from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopstop_cli.terminal import PolicyOption, chosen_policy, complain, plural
from loopstop_detection.text import printable

if TYPE_CHECKING:
    from loopstop_detection.report import Report
    from loopstop_detection.step import Step

_COLOURS = {"ok": "green", "warn": "yellow", "pause": "magenta", "kill": "red"}


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"


def analyze(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", show_default=False)],
    policy: PolicyOption = "default",
    output: Annotated[Format, typer.Option("--format", help="jsonl gives one report a line.")] = Format.TEXT,
) -> None:
    """Report on each session in OTLP trace files: protobuf, JSON or JSON Lines, gzipped or not.

    Exits with 0 whatever it finds, and with 1 if a file could not be read.
    """
    from loopstop_detection import replay

    rules = chosen_policy(policy)
    unreadable: list[Path] = []
    verdicts: Counter[str] = Counter()
    for report in replay.analyze(_steps(files, unreadable), rules):
        verdicts[report.verdict] += 1
        if output is Format.JSONL:
            # In ASCII, so that no control character from a trace reaches a terminal.
            typer.echo(json.dumps(report.model_dump(mode="json")))
        else:
            typer.echo("\n".join(describe(report)) + "\n")
    if output is Format.TEXT and verdicts.total() > 1:
        shares = ", ".join(f"{verdicts[verdict]:,} {verdict}" for verdict in _COLOURS if verdicts[verdict])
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


def describe(report: "Report") -> Iterator[str]:
    services = f" ({printable(', '.join(report.services), 100)})" if report.services else ""
    verdict = typer.style(report.verdict, fg=_COLOURS[report.verdict], bold=True)
    yield f"Session {printable(report.session_id, 200)}{services}: {verdict}"
    counts = [plural(report.llm_calls, "model call"), plural(report.tool_calls, "tool call")]
    if report.handoffs:
        counts.append(plural(report.handoffs, "hand-off"))
    if report.input_tokens is not None:
        out = "" if report.output_tokens is None else f" and {report.output_tokens:,} out"
        counts.append(f"{report.input_tokens:,} tokens in{out}")
    if report.dollars is not None:
        counts.append(f"${report.dollars:,.2f}" if report.dollars >= 0.01 else "under $0.01")
    yield f"  {', '.join(counts)}, tension {report.tension:.2f}"
    for finding in report.findings:
        when = plural(finding.after_llm_calls, "model call")
        when += f" and {plural(finding.after_tool_calls, 'tool call')}"
        yield f"  {finding.action} ({finding.detector}), after {when}: {printable(finding.message)}"
        shown = (
            f"step{'s' * (len(finding.steps) > 1)} {', '.join(str(mark.number) for mark in finding.steps)}"
        )
        ended = f"; last progress at step {finding.last_progress.number}" if finding.last_progress else ""
        yield f"    {shown}{ended}"
    for reason, times in Counter(stop.reason for stop in report.stops).items():
        yield f"  stopped{f' {times} times' if times > 1 else ''}: {printable(reason, 300)}"
    did = report.interventions
    for number, noun, what in (
        (did.phrases_removed, "phrase", "removed from tool output"),
        (did.warnings, "warning", "handed to the model"),
        (did.calls_delayed, "tool call", "delayed by a rate limit"),
        (did.calls_refused, "tool call", "refused by a rate limit"),
    ):
        if number:
            yield f"  {plural(number, noun)} {what}"
    for note in report.notes:
        yield f"  note: {note}"
