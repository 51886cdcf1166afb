"""The kill switch's commands: `sessions`, `kill`, `release`, `orders` and `audit`."""

import sys
from typing import Annotated, Any
from urllib.parse import quote

import typer

from loopstop_cli.remote import Url, ask, author, local_time, seconds_in, warn_if_unknown, whom
from loopstop_cli.terminal import Failure, plural, show_table

_PATHS = {"kill": "/kills", "exempt": "/exemptions"}


def sessions(limit: Annotated[int, typer.Option(min=1)] = 20, url: Url = None) -> None:
    """List the sessions last heard from, the tensest first."""
    found = ask(url, "GET", "/sessions", params={"limit": limit})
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
                local_time(one["last_received_at"]),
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
    duration: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="Lift it after, say, 15m.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before --all.")] = False,
    url: Url = None,
) -> None:
    """Order agents to stop. The order holds until it is released or expires."""
    named = {"session": session, "agent": agent, "service": service, "user": user}
    match: dict[str, Any] = {key: value for key, value in named.items() if value is not None}
    if bool(match) == everything:
        raise Failure("say whom to stop: a session, --agent, --service or --user, or else --all by itself")
    seconds = seconds_in(duration)
    if everything and not yes:
        if not sys.stdin.isatty():
            raise Failure("--all stops every agent, and there is no terminal to ask on: add --yes")
        typer.confirm("Stop every agent, and refuse new ones?", abort=True)
    body = {
        "match": match or {"all": True},
        "reason": reason,
        "author": author(),
        "expires_in_seconds": seconds,
    }
    order = ask(url, "POST", "/kills", json=body)
    print(f"Ordered a stop to {whom(order)}. `loopstop orders` shows who has confirmed it.")
    print(f"To undo: loopstop release {order['id']}", flush=True)
    if session:
        warn_if_unknown(url, session)


def release(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[ORDER|SESSION]", help="An order, or a session with orders on it."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Undo `kill --all`. Narrower orders stay.")
    ] = False,
    reason: Annotated[str | None, typer.Option(help="Why, for the audit log.")] = None,
    url: Url = None,
) -> None:
    """Lift an order. A session's name lifts its kills, or its exemptions if it has no kill."""
    if (target is not None) == everything:
        raise Failure("say what to release: an order, a session, or --all")
    standing = _standing(url)
    chosen = [
        order
        for order in standing
        if (order["match"]["all"] if everything else target in (order["id"], order["match"]["session"]))
    ]
    kills = [order for order in chosen if order["effect"] == "kill"]
    if not (chosen := kills if kills or everything else chosen):
        what = "stops everything" if everything else f"has the id or the session '{target}'"
        raise Failure(f"no standing order {what}; `loopstop orders` lists those that stand")
    for order in chosen:
        path = f"{_PATHS[order['effect']]}/{quote(order['id'], safe='')}"
        ask(url, "DELETE", path, params={"author": author(), "reason": reason})
        print(f"Released order {order['id']} on {whom(order)}.")
    if left := len(standing) - len(chosen):
        print(f"Still standing: {plural(left, 'other order')}.")


def orders(url: Url = None) -> None:
    """List the orders that stand, and who has confirmed them."""
    standing = _standing(url)
    if not standing:
        print("No orders stand.")
        return
    show_table(
        ("Order", "Effect", "On", "Since", "Until", "By", "Received", "Stopped", "Reason"),
        (
            (
                *(order["id"], order["effect"], whom(order), local_time(order["created_at"])),
                *(local_time(order["expires_at"]) if order["expires_at"] else "released", order["author"]),
                *(_processes(order, "received"), _processes(order, "stopped"), order["reason"]),
            )
            for order in standing
        ),
    )


def audit(limit: Annotated[int, typer.Option(min=1, max=10_000)] = 20, url: Url = None) -> None:
    """List who gave or released each order, when and why, the newest first."""
    entries = ask(url, "GET", "/audit", params={"limit": limit})
    if not entries:
        print("No order has been given.")
        return
    show_table(
        ("When", "Action", "Order", "On", "By", "Reason"),
        (
            (
                *(local_time(entry["at"]), entry["action"]),
                *((entry["order"]["id"], whom(entry["order"])) if entry["order"] else ("", entry["detail"])),
                *(entry["author"], entry["reason"]),
            )
            for entry in entries
        ),
    )


def _standing(url: str | None) -> list[dict[str, Any]]:
    return [order for path in _PATHS.values() for order in ask(url, "GET", path)]


def _processes(order: dict[str, Any], state: str) -> str:
    return str(len({one["process"] for one in order["acknowledgements"] if one["state"] == state}))
