"""`loopstop observe` and `loopstop exempt`: the off switch for Loopstop's own mistakes."""

from typing import Annotated, Any

import typer

from loopstop_cli.reach import warn_if_unknown
from loopstop_cli.remote import AsJson, Url, ask, author, local_time, seconds_in, whom
from loopstop_cli.terminal import Failure, show_json

Duration = Annotated[str | None, typer.Option("--for", metavar="TIME", help="Such as 15m, 1h or 2d.")]
Reason = Annotated[str, typer.Option(help="Why, for the audit log.")]


def observe(
    service: Annotated[str | None, typer.Option(help="Only this service.")] = None,
    agent: Annotated[str | None, typer.Option(help="Only this agent, and those that it started.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every agent.")] = False,
    duration: Duration = "1h",
    reason: Reason = "an operator suspended detectors' kills",
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Report loops but stop none for a while, whatever the agents' own policy says."""
    match = {key: value for key, value in {"service": service, "agent": agent}.items() if value is not None}
    if bool(match) == everything:
        raise Failure("say whom to observe: --service or --agent, or else --all by itself")
    _spare(url, match or {"all": True}, duration, reason, as_json)


def exempt(
    session: Annotated[str, typer.Argument(help="The session to spare.", show_default=False)],
    duration: Duration = None,
    reason: Reason = "an operator exempted it",
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Let a session go on whatever detectors and budgets find, also after they have stopped it."""
    _spare(url, {"session": session}, duration, reason, as_json)


def _spare(url: str | None, match: dict[str, Any], duration: str | None, reason: str, as_json: bool) -> None:
    body = {"match": match, "reason": reason, "author": author(), "expires_in_seconds": seconds_in(duration)}
    order = ask(url, "POST", "/exemptions", json=body)
    warn_if_unknown(url, order)
    if as_json:
        show_json(order)
        return
    until = local_time(order["expires_at"]) if order["expires_at"] else "this is released"
    print(f"Until {until}, no detector, budget or breaker stops {whom(order)}. Operators' kills still hold.")
    print(f"To undo: loopstop release {order['id']}", flush=True)
