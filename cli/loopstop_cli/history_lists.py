"""The commands that list what is stored: `sessions` and `loops`."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from loopstop_cli.remote import AsJson, Url, ask, local_time, seconds_in
from loopstop_cli.terminal import show_json, show_table

_Service = Annotated[str, typer.Option(help="Only of this service.", show_default=False)]
_Since = Annotated[str | None, typer.Option(metavar="TIME", help="Only within this time, such as 1h or 7d.")]
_VERSIONS_SHOWN = 3


class Verdict(StrEnum):
    OK = "ok"
    WARN = "warn"
    PAUSE = "pause"
    KILL = "kill"


def sessions(
    search: Annotated[
        str, typer.Argument(help="Part of a session's id, user, service, agent or tool.", show_default=False)
    ] = "",
    service: _Service = "",
    user: Annotated[str, typer.Option(help="Only of this user.", show_default=False)] = "",
    verdict: Annotated[
        Verdict | None,
        typer.Option(help="The strongest action found while it ran.", show_default=False),
    ] = None,
    detector: Annotated[str, typer.Option(help="Only with a finding of this one.", show_default=False)] = "",
    fingerprint: Annotated[
        str, typer.Option(help="Only with this loop, as `loops` lists it.", show_default=False)
    ] = "",
    since: _Since = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000)] = 20,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List the sessions last heard from, the tensest first."""
    filters = _given(
        q=search,
        service=service,
        user=user,
        verdict=verdict,
        detector=detector,
        fingerprint=fingerprint,
        since_seconds=seconds_in(since, "--since"),
    )
    found = ask(url, "GET", "/sessions", params=filters | {"limit": limit})
    found.sort(key=lambda one: -(one["tension"] or 0))
    if as_json:
        show_json(found)
    elif found:
        headings = ("Session", "Services", "Last heard", "Steps", "Tokens", "Verdict", "Tension")
        show_table(headings, map(_session_row, found))
    elif filters:
        print("No session matches.")
    else:
        print("No sessions yet. Start an agent with `loopstop run -- python agent.py`.")


def loops(
    service: _Service = "",
    since: _Since = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000)] = 20,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List the loops in stored sessions, one row for each fault, the most wasteful first."""
    filters = _given(service=service, since_seconds=seconds_in(since, "--since"))
    found = ask(url, "GET", "/loops", params=filters | {"limit": limit})
    if as_json:
        show_json(found)
    elif found:
        headings = ("Fingerprint", "Loop", "Service", "Sessions", "Wasted", "First seen", "Last seen")
        show_table(headings, map(_loop_row, found))
    else:
        print("No loop matches." if filters else "No loop has been found.")


def _given(**filters: object) -> dict[str, object]:
    # An argument may hold bytes that are not text, which a URL cannot.
    return {name: str(value).encode(errors="replace").decode() for name, value in filters.items() if value}


def _session_row(one: Any) -> tuple[str, ...]:
    return (
        *(one["session_id"], ", ".join(one["services"]), local_time(one["last_received_at"])),
        *(f"{one['steps']:,}", "" if one["tokens"] is None else f"{one['tokens']:,}", one["live_verdict"]),
        "" if one["tension"] is None else f"{one['tension']:.2f}",
    )


def _loop_row(group: Any) -> tuple[str, ...]:
    dollars, tokens, steps = (group[f"wasted_{unit}"] for unit in ("dollars", "tokens", "steps"))
    wasted = (
        dollars and (f"${dollars:,.2f}" if dollars >= 0.01 else "under $0.01"),
        tokens and f"{tokens:,} tokens",
        steps and f"{steps:,} steps",
    )
    service = f"{group['service']} {', '.join(group['versions'][-_VERSIONS_SHOWN:])}".strip()
    return (
        *(group["fingerprint"], group["title"], service, f"{group['sessions']:,}"),
        *(", ".join(filter(None, wasted)), local_time(group["first_seen"]), local_time(group["last_seen"])),
    )
