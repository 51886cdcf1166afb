"""The commands that talk to a server: `sessions`, `kill`, `release` and `orders`."""

import getpass
import os
import sys
from datetime import datetime
from typing import Annotated, Any
from urllib.parse import quote

import typer

from loopstop_cli.terminal import Failure, complain, plural, show_table
from loopstop_detection.text import printable

Url = Annotated[
    str | None, typer.Option(envvar="LOOPSTOP_URL", help="The server. [default: http://127.0.0.1:4318]")
]


def sessions(limit: Annotated[int, typer.Option(min=1)] = 20, url: Url = None) -> None:
    """List the sessions last heard from, the tensest first."""
    found = _ask(url, "GET", "/sessions", params={"limit": limit})
    found.sort(key=lambda one: -(one["tension"] or 0))
    if not found:
        print("No sessions yet. Start an agent with `loopstop run -- python agent.py`.")
        return
    show_table(
        ("Session", "Services", "Last heard", "Verdict", "Tension"),
        (
            (
                one["session_id"],
                ", ".join(one["services"]),
                _local(one["last_received_at"]),
                one["live_verdict"],
                "" if one["tension"] is None else f"{one['tension']:.2f}",
            )
            for one in found
        ),
    )


def kill(
    session: Annotated[str | None, typer.Argument(help="The session to stop.", show_default=False)] = None,
    everything: Annotated[bool, typer.Option("--all", help="Stop every agent.")] = False,
    agent: Annotated[str | None, typer.Option(help="Only this agent, and those that it started.")] = None,
    service: Annotated[str | None, typer.Option(help="Only this service.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's sessions.")] = None,
    reason: Annotated[str, typer.Option(help="Why. The agents are told this.")] = "an operator stopped it",
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before --all.")] = False,
    url: Url = None,
) -> None:
    """Order agents to stop. The order holds until it is released."""
    named = {"session": session, "agent": agent, "service": service, "user": user}
    match: dict[str, Any] = {key: value for key, value in named.items() if value is not None}
    if bool(match) == everything:
        raise Failure("say whom to stop: a session, --agent, --service or --user, or else --all by itself")
    if everything and not yes:
        if not sys.stdin.isatty():
            raise Failure("--all stops every agent, and there is no terminal to ask on: add --yes")
        typer.confirm("Stop every agent, and refuse new ones?", abort=True)
    body = {"match": match or {"all": True}, "reason": reason, "author": _author()}
    order = _ask(url, "POST", "/kills", json=body)
    print(f"Ordered a stop to {_whom(order)}. `loopstop orders` shows who has confirmed it.")
    print(f"To undo: loopstop release {order['id']}", flush=True)
    if session and _is_unknown(url, session):
        complain(f"the server has no spans of a session '{session}'. The order holds if one starts.")


def release(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[ORDER|SESSION]", help="An order, or a session with orders on it."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Undo `kill --all`. Narrower orders stay.")
    ] = False,
    url: Url = None,
) -> None:
    """Lift an order, so that the agents it stopped can work again."""
    if (target is not None) == everything:
        raise Failure("say what to release: an order, a session, or --all")
    standing = _ask(url, "GET", "/kills")
    chosen = [
        order
        for order in standing
        if (order["match"]["all"] if everything else target in (order["id"], order["match"]["session"]))
    ]
    if not chosen:
        what = "stops everything" if everything else f"has the id or the session '{target}'"
        raise Failure(f"no standing order {what}; `loopstop orders` lists those that stand")
    for order in chosen:
        _ask(url, "DELETE", f"/kills/{quote(order['id'], safe='')}", params={"author": _author()})
        print(f"Released order {order['id']} on {_whom(order)}.")
    if left := len(standing) - len(chosen):
        print(f"Still standing: {plural(left, 'other order')}.")


def orders(url: Url = None) -> None:
    """List the orders that stand, and who has confirmed them."""
    standing = _ask(url, "GET", "/kills")
    if not standing:
        print("No orders stand.")
        return
    show_table(
        ("Order", "Stops", "Since", "By", "Received", "Stopped", "Reason"),
        (
            (
                *(order["id"], _whom(order), _local(order["created_at"]), order["author"]),
                *(_processes(order, "received"), _processes(order, "stopped"), order["reason"]),
            )
            for order in standing
        ),
    )


def _is_unknown(url: str | None, session: str) -> bool:
    try:
        _ask(url, "GET", f"/sessions/{quote(session, safe='')}", seconds=2)
    except Failure as failure:
        return getattr(failure.__context__, "status", None) == 404
    return False


def _ask(url: str | None, method: str, path: str, **options: Any) -> Any:
    from loopstop._internal.client import Client, ServerError
    from loopstop._internal.settings import DEFAULT_URL, checked_url

    try:
        client = Client(checked_url(url or DEFAULT_URL), os.environ.get("LOOPSTOP_TOKEN"))
    except ValueError as error:
        raise Failure(str(error)) from None
    try:
        return client.request(method, f"/api/v1{path}", **options).json()
    except ServerError as error:
        advice = "" if error.status else "; start one with `loopstop serve`, or set LOOPSTOP_URL"
        raise Failure(f"{error}{advice}") from None
    except ValueError:
        raise Failure(f"what answers at {client.url} is not Loopstop") from None


def _whom(order: dict[str, Any]) -> str:
    if order["match"]["all"]:
        return "everything"
    whom = ", ".join(f"{key} {value}" for key, value in order["match"].items() if value)
    return printable(f"{plural(len(order['runs']), 'run')} of {whom}" if order["runs"] else whom)


def _processes(order: dict[str, Any], state: str) -> str:
    return str(len({one["process"] for one in order["acknowledgements"] if one["state"] == state}))


def _local(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M:%S}"


def _author() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "cli"
