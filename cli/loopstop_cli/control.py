"""The kill switch's commands: `kill`, `pause`, `approve` and `release`."""

import sys
from enum import StrEnum
from typing import Annotated, Any
from urllib.parse import quote

import typer

from loopstop_cli import reach
from loopstop_cli.remote import AsJson, Url, ask, author, local_time, seconds_in, warn_if_unknown, whom
from loopstop_cli.terminal import Failure, plural, show_json

Session = Annotated[str | None, typer.Argument(help="A session's id.", show_default=False)]
Everything = Annotated[bool, typer.Option("--all", help="Every agent.")]
Agent = Annotated[str | None, typer.Option(help="Only this agent, and those that it started.")]
Service = Annotated[str | None, typer.Option(help="Only this service, and the agents that it started.")]
User = Annotated[str | None, typer.Option(help="Only this user's sessions.")]
Resource = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="Only processes with this resource attribute. May be repeated."),
]
Reason = Annotated[str | None, typer.Option(help="Why. The agents are told this. A terminal asks for it.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before --all.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what it would reach, and change nothing.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow it until all have confirmed, or exit with 1.")]
Timeout = Annotated[str, typer.Option(metavar="TIME", help="How long --wait waits.")]
WhyLifted = Annotated[str | None, typer.Option(help="Why, for the audit log.")]


class Then(StrEnum):
    KILL = "kill"
    RESUME = "resume"


def kill(
    session: Session = None,
    everything: Everything = False,
    agent: Agent = None,
    service: Service = None,
    user: User = None,
    resource: Resource = None,
    reason: Reason = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="Lift it after, say, 15m.")
    ] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    wait: Wait = False,
    timeout: Timeout = "30s",
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Order agents to stop. The order holds until it is released or expires."""
    match = _match("stop", everything, resource, session=session, agent=agent, service=service, user=user)
    terms, patience = {"expires_in_seconds": seconds_in(duration)}, seconds_in(timeout, "--timeout")
    if dry_run:
        reach.show_preview(url, match, as_json)
        return
    order = _give(url, "stop", "/kills", match, reason, yes, terms)
    lines = [f"Ordered a stop to {whom(order)}.", f"To undo: loopstop release {order['id']}"]
    _report(url, order, lines, patience if wait else None, as_json)


def pause(
    session: Session = None,
    everything: Everything = False,
    agent: Agent = None,
    service: Service = None,
    user: User = None,
    resource: Resource = None,
    reason: Reason = None,
    duration: Annotated[str, typer.Option("--for", metavar="TIME", help="How long it waits.")] = "10m",
    then: Annotated[Then, typer.Option(help="What happens if nobody approves by then.")] = Then.KILL,
    yes: Yes = False,
    dry_run: DryRun = False,
    wait: Wait = False,
    timeout: Timeout = "30s",
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Hold agents at their next call, until someone approves or kills them."""
    match = _match("pause", everything, resource, session=session, agent=agent, service=service, user=user)
    terms, patience = {"seconds": seconds_in(duration), "then": then}, seconds_in(timeout, "--timeout")
    if dry_run:
        reach.show_preview(url, match, as_json)
        return
    order = _give(url, "pause", "/pauses", match, reason, yes, terms)
    fate = "is killed" if then is Then.KILL else "goes on"
    lines = [
        f"Paused {whom(order)}. At {local_time(order['waits_until'])} it {fate}.",
        f"To let it go on: loopstop approve {order['id']}",
    ]
    _report(url, order, lines, patience if wait else None, as_json)


def approve(
    target: Annotated[str, typer.Argument(metavar="ORDER|SESSION", help="A pause, or a paused session.")],
    reason: WhyLifted = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Let paused work go on."""
    standing = ask(url, "GET", "/orders")
    chosen = [order for order in standing if order["effect"] == "pause" and _is_named(order, target)]
    if not chosen:
        raise Failure(
            f"no pause has the id or the session '{target}'; `loopstop orders` lists those that stand"
        )
    _lift(url, chosen, standing, reason, as_json)


def release(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[ORDER|SESSION]", help="An order, or a session with orders on it."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Undo `kill --all` and `pause --all`. Narrower orders stay.")
    ] = False,
    reason: WhyLifted = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Lift an order. A session's name lifts its kills and pauses, or its exemptions if it has neither."""
    if (target is not None) == everything:
        raise Failure("say what to release: an order, a session, or --all")
    standing = ask(url, "GET", "/orders")
    chosen = [one for one in standing if (one["match"]["all"] if target is None else _is_named(one, target))]
    stops = [order for order in chosen if order["effect"] != "exempt"]
    if not (chosen := stops if stops or everything else chosen):
        what = "stops everything" if everything else f"has the id or the session '{target}'"
        raise Failure(f"no standing order {what}; `loopstop orders` lists those that stand")
    _lift(url, chosen, standing, reason, as_json)


def _match(verb: str, everything: bool, resource: list[str] | None, **named: str | None) -> dict[str, Any]:
    match: dict[str, Any] = {key: value for key, value in named.items() if value is not None}
    for pair in resource or ():
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise Failure(f"--resource takes KEY=VALUE, such as service.version=1.4.2, not '{pair}'")
        if match.setdefault("resource", {}).setdefault(key, value) != value:
            raise Failure(f"--resource gives {key} two values, and no process could have both")
    if bool(match) == everything:
        raise Failure(
            f"say whom to {verb}: a session, --agent, --service, --user, --resource, or --all by itself"
        )
    return match or {"all": True}


def _give(
    url: str | None,
    verb: str,
    path: str,
    match: dict[str, Any],
    reason: str | None,
    yes: bool,
    terms: dict[str, Any],
) -> Any:
    if "all" in match and not yes:
        if not sys.stdin.isatty():
            raise Failure(f"--all would {verb} every agent, and there is no terminal to ask on: add --yes")
        print(reach.extent(reach.preview(url, match)), file=sys.stderr)
        typer.confirm(f"{verb.capitalize()} every agent, and those that start later?", abort=True, err=True)
    if reason is None:
        if not sys.stdin.isatty():
            raise Failure("an order needs a reason: add --reason")
        reason = typer.prompt("Reason", err=True)
    return ask(url, "POST", path, json={"match": match, "reason": reason, "author": author(), **terms})


def _report(url: str | None, order: Any, lines: list[str], patience: float | None, as_json: bool) -> None:
    if not as_json:
        hint = [] if patience else [f"To see who has confirmed it: loopstop orders {order['id']}"]
        print(lines[0], *hint, *lines[1:], sep="\n", flush=True)
    if session := order["match"]["session"]:
        warn_if_unknown(url, session)
    if patience:
        reach.wait_for(url, order, patience, as_json)
    elif as_json:
        show_json(order)


def _is_named(order: Any, target: str) -> bool:
    return target in (order["id"], order["match"]["session"])


def _lift(url: str | None, chosen: list[Any], standing: list[Any], reason: str | None, as_json: bool) -> None:
    lifted = []
    for order in chosen:
        path = f"/orders/{quote(order['id'], safe='')}"
        lifted.append(ask(url, "DELETE", path, params={"author": author(), "reason": reason}))
        if not as_json:
            verb = "Approved" if order["effect"] == "pause" else "Released"
            print(f"{verb} order {order['id']} on {whom(order)}.")
    if as_json:
        show_json(lifted)
    elif left := len(standing) - len(chosen):
        print(f"Still standing: {plural(left, 'other order')}.")
