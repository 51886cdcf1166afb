"""`loopstop analyze`."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from loopstop_cli.meter import Meter
from loopstop_cli.remote import Url
from loopstop_cli.terminal import PathsArgument, chosen_policy, plural

if TYPE_CHECKING:
    from loopstop_cli.recording import Recording
    from loopstop_detection.policy import Policy
    from loopstop_detection.postmortem.shapes import PostMortem

# 1 is for what could not be read, and 2 for a wrong use of the command.
FOUND_EXIT_CODE = 3


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"
    HTML = "html"


class Level(StrEnum):
    """From the mildest to the strongest."""

    WARN = "warn"
    PAUSE = "pause"
    KILL = "kill"


class _Case(NamedTuple):
    recording: "Recording"
    policy: "Policy"
    is_stored: bool = False


def analyze(
    paths: PathsArgument = None,
    session: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="A session in the server's store. May be repeated.")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE",
            help="A preset or a TOML file. [default: LOOPSTOP_POLICY, or the server's for --session]",
        ),
    ] = None,
    output: Annotated[
        Format, typer.Option("--format", help="jsonl gives one report a line, and html one file.")
    ] = Format.TEXT,
    fail_on: Annotated[
        Level | None, typer.Option(help="Exit with 3 if a session has this verdict or a stronger one.")
    ] = None,
    url: Url = None,
) -> None:
    """Report on each session in OTLP trace files, folders, standard input (-) or the server's store.

    Exits with 1 if something could not be read, and else with 0 whatever it finds, but for --fail-on.
    """
    if not paths and not session and sys.stdin.isatty():
        raise typer.BadParameter("name a file, a folder or a --session, or pipe traces in")
    with Meter() as meter:
        stored, all_stored = _from_store(session, policy, url, meter) if session else ([], True)
        given = paths or ([] if session else [Path("-")])
        filed, all_filed = _from_files(given, policy, meter) if given else ([], True)
        verdicts = _show(stored + filed, output, meter)
    if not (all_stored and all_filed):
        raise typer.Exit(1)
    if fail_on and (failed := sum(verdicts[level] for level in list(Level)[list(Level).index(fail_on) :])):
        meter.complain(f"{failed:,} of {plural(verdicts.total(), 'session')} reached --fail-on {fail_on}")
        raise typer.Exit(FOUND_EXIT_CODE)


def _from_files(paths: list[Path], policy: str | None, meter: Meter) -> tuple[list[_Case], bool]:
    from loopstop_cli.inputs import Inputs
    from loopstop_cli.recording import Recording
    from loopstop_detection import replay
    from loopstop_detection.dialects import read_step

    rules = chosen_policy(policy if policy is not None else os.environ.get("LOOPSTOP_POLICY") or "default")
    inputs = Inputs(paths, meter, if_name=". For a session in the server's store, give --session")
    sessions = replay.by_session(inputs.read(lambda received: read_step(received.span)))
    return [_Case(Recording(*one), rules) for one in sessions.items()], not inputs.any_unreadable


def _from_store(
    names: list[str], policy: str | None, url: str | None, meter: Meter
) -> tuple[list[_Case], bool]:
    from loopstop_cli.store import Store, UnknownSession

    store, cases, all_found = Store(url, meter), {}, True
    rules = store.policy() if policy is None else chosen_policy(policy)
    for name in names:
        try:
            recording = store.recording(name)
            cases[recording.session_id] = _Case(recording, rules, is_stored=True)
        except UnknownSession as failure:
            all_found = False
            meter.complain(str(failure))
    return list(cases.values()), all_found


def _show(cases: list[_Case], output: Format, meter: Meter) -> Counter[str]:
    """Returns how many sessions have each verdict."""
    verdicts: Counter[str] = Counter()

    def in_turn() -> Iterator[_Case]:
        for index, case in enumerate(cases):
            meter.show(f"Replaying {plural(len(cases), 'session')}", index / len(cases))
            yield case

    if output is Format.JSONL:
        _show_reports(in_turn(), verdicts, meter)
    elif output is Format.TEXT:
        _show_text(_post_mortems(in_turn(), verdicts), verdicts, meter)
    elif cases:
        from loopstop_dashboards.report import stand_alone

        meter.echo(stand_alone(_post_mortems(in_turn(), verdicts)).encode())
    return verdicts


def _show_reports(cases: Iterable[_Case], verdicts: Counter[str], meter: Meter) -> None:
    from loopstop_detection import replay
    from loopstop_detection.report import each_once

    for recording, policy, is_stored in cases:
        report = replay.report(recording.session_id, recording.steps, policy)
        report.live_findings = each_once(report.live_findings + recording.live_findings)
        verdicts[report.verdict] += 1
        # In ASCII, so that no control character from a trace reaches a terminal.
        meter.echo(
            json.dumps(report.model_dump(mode="json") | ({"orders": recording.orders} if is_stored else {}))
        )


def _post_mortems(cases: Iterable[_Case], verdicts: Counter[str]) -> Iterator["PostMortem"]:
    from loopstop_detection.postmortem import post_mortem

    for recording, policy, _ in cases:
        found = post_mortem(recording.session_id, recording.steps, policy, recording.live_findings)
        verdicts[found.report.verdict] += 1
        yield found


def _show_text(post_mortems: Iterable["PostMortem"], verdicts: Counter[str], meter: Meter) -> None:
    from loopstop_cli.postmortem_text import COLOURS, describe

    for found in post_mortems:
        meter.echo("\n".join(describe(found)) + "\n")
    if verdicts.total() > 1:
        shares = ", ".join(f"{verdicts[verdict]:,} {verdict}" for verdict in COLOURS if verdicts[verdict])
        meter.echo(f"{plural(verdicts.total(), 'session')}: {shares}")
