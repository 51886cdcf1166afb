"""`loopstop import` and `loopstop export`."""

import gzip
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated

import typer

from loopstop_cli.meter import Meter
from loopstop_cli.remote import AsJson, Url, seconds_in
from loopstop_cli.terminal import Failure, PathsArgument, plural, show_json


def import_(paths: PathsArgument = None, as_json: AsJson = False, url: Url = None) -> None:
    """Store OTLP trace files, folders or standard input (-) in the server, as history.

    An import stops nobody and counts against no budget. Spans that are stored already count once.
    """
    from loopstop_cli.inputs import STANDARD_INPUT, Inputs
    from loopstop_cli.spool import Spool
    from loopstop_cli.store import Store
    from loopstop_detection import replay

    if not paths and sys.stdin.isatty():
        raise typer.BadParameter("name a file or a folder, or pipe traces in")
    totals = Counter(added=0, known=0)
    with Meter() as meter, TemporaryFile() as scratch:
        store, inputs, spool = Store(url, meter), Inputs(paths or [STANDARD_INPUT], meter), Spool(scratch)
        # A wrong address or token should show before the files are read, not after.
        store.add(b"")
        try:
            sessions = replay.by_session(inputs.read(spool.keep))
        except OSError as error:
            raise Failure(f"cannot write a temporary file: {error.strerror}; set TMPDIR") from None
        spans, added_before = sum(map(len, sessions.values())), 0
        for part in spool.parts(sessions):
            meter.show(f"Importing {plural(spans, 'span')}", totals.total() / spans)
            # A session in parts is judged once, with its last part, and only if any part was new.
            judge = (totals["added"] > added_before or None) if part.is_last else False
            answer = store.add(part.request, part.session, judge)
            totals.update(added=answer["added"], known=answer["known"])
            added_before = totals["added"] if part.is_last else added_before
    if as_json:
        show_json({"sessions": len(sessions), **totals})
    elif sessions:
        known = f" {totals['known']:,} were stored already." if totals["known"] else ""
        print(f"Imported {plural(totals['added'], 'span')} of {plural(len(sessions), 'session')}.{known}")
    if inputs.any_unreadable:
        raise typer.Exit(1)


def export(
    sessions: Annotated[list[str] | None, typer.Argument(metavar="[SESSION]...", show_default=False)] = None,
    since: Annotated[
        str | None, typer.Option(help="Sessions heard from within this time, such as 7d.")
    ] = None,
    service: Annotated[str | None, typer.Option(help="Sessions of this service.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A file, gzipped if it ends in .gz. [default: standard output]"),
    ] = None,
    url: Url = None,
) -> None:
    """Write stored sessions as OTLP protobuf, each span just as it was sent. With no choice, all of them."""
    from loopstop_cli.store import Store

    seconds = seconds_in(since, "--since")
    if sessions and (since or service):
        raise typer.BadParameter("name sessions, or choose them with --since and --service, but not both")
    path = None if output == Path("-") else output
    if path and path.name.removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson")):
        raise typer.BadParameter("export writes protobuf, not JSON: end the name with .pb or .pb.gz")
    if path is None and sys.stdout.isatty():
        raise typer.BadParameter("protobuf is not for a terminal: give --output, or redirect it")
    count = 0
    with Meter() as meter, _writing(path) as write:
        store = Store(url, meter)
        listed = (one.session_id for one in store.sessions(seconds, service))
        for name in dict.fromkeys(sessions) if sessions else listed:
            write(store.spans(name))
            count += 1
            meter.show(f"Exported {plural(count, 'session')}")
        if not count:
            raise Failure("no stored session fits, so nothing was written")
    if path:
        print(f"Exported {plural(count, 'session')} to {path}.", file=sys.stderr)


@contextmanager
def _writing(path: Path | None) -> Iterator[Callable[[bytes], object]]:
    """A file appears whole or not at all, since half of an export would read as a smaller one."""
    if path is None:
        yield sys.stdout.buffer.write
        return
    try:
        with ExitStack() as cleanup:
            # A device or a pipe must not be replaced.
            is_special = path.exists() and not path.is_file()
            target = path if is_special else path.resolve()
            draft = target if is_special else target.with_name(f".{target.name}.{os.getpid()}")
            if not is_special:
                cleanup.callback(draft.unlink, missing_ok=True)
            with gzip.open(draft, "wb", 6) if path.suffix == ".gz" else draft.open("wb") as file:
                yield file.write
            if not is_special:
                draft.replace(target)
    except OSError as error:
        raise Failure(f"cannot write {path}: {str(error.strerror).lower()}") from None
