"""`loopstop delete`."""

import sys
import time
from typing import Annotated, Any

import typer

from loopstop_cli.remote import AsJson, Url, ask, author
from loopstop_cli.terminal import Failure, complain, plural, show_json
from loopstop_detection.text import printable

_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 300


def delete(
    session: Annotated[str | None, typer.Argument(help="A session's id.", show_default=False)] = None,
    user: Annotated[str | None, typer.Option(help="Every session of this user.")] = None,
    reason: Annotated[
        str | None, typer.Option(help="Why, for the audit log. A terminal asks for it.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would go, and change nothing.")
    ] = False,
    wait: Annotated[bool, typer.Option(help="Return only when it has left the disk.")] = True,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Delete a session's or a user's data from the server and its disk. This cannot be undone."""
    if bool(session) == bool(user) or "" in (session, user):
        raise Failure("name one thing to delete: a session's id, or --user")
    whose = {"session": session} if session else {"user": user}
    whom = printable(f"session '{session}'" if session else f"user '{user}'")
    extent = ask(url, "GET", "/deletions/preview", params=whose, seconds=_ANSWER_SECONDS)
    if dry_run and as_json:
        show_json(extent)
        return
    if not extent["sessions"]:
        raise Failure(f"the server has nothing of {whom}")
    print(*_preview(whom, extent), sep="\n", file=sys.stdout if dry_run else sys.stderr)
    if dry_run:
        return
    body = whose | {"reason": _agreed(reason, yes), "author": author()}
    deletion = ask(url, "POST", "/deletions", json=body, seconds=_ANSWER_SECONDS)
    if wait:
        deletion = _finished(url, deletion)
    if as_json:
        show_json(deletion)
    else:
        what = f"{plural(deletion['spans'], 'span')} in {plural(deletion['sessions'], 'session')}"
        print(f"{'Deleted' if deletion['done_at'] else 'Deleting'} {what} (deletion {deletion['id']}).")


def _preview(whom: str, extent: Any) -> list[str]:
    counts = f"{plural(extent['spans'], 'span')} and {plural(extent['findings'], 'finding')}"
    lines = [f"The server has {counts} of {whom}, in {plural(extent['sessions'], 'session')}:"]
    lines += [f"  {printable(name, 200)}" for name in extent["some_sessions"]]
    if more := extent["sessions"] - len(extent["some_sessions"]):
        lines.append(f"  and {more:,} more")
    if users := extent["other_users"]:
        lines.append(f"A session goes whole, so this takes spans of: {printable(', '.join(users), 500)}")
    return lines


def _agreed(reason: str | None, yes: bool) -> str:
    if not sys.stdin.isatty() and (reason is None or not yes):
        raise Failure("there is no terminal to ask on: give --yes and --reason")
    if not yes:
        typer.confirm("Delete this for good?", abort=True, err=True)
    return str(typer.prompt("Reason", err=True)) if reason is None else reason


def _finished(url: str | None, deletion: Any) -> Any:
    told, goes_on = "", f"deletion {deletion['id']} is on record, and the server will finish it"
    try:
        while not deletion["done_at"]:
            if deletion["trouble"] not in ("", told):
                complain(f"waiting: {(told := deletion['trouble'])}")
            time.sleep(_POLL_SECONDS)
            deletion = ask(url, "GET", f"/deletions/{deletion['id']}")
    except Failure as failure:
        raise Failure(f"{failure.__context__ or failure}; {goes_on}") from None
    except KeyboardInterrupt:
        raise Failure(goes_on, 130) from None
    return deletion
