"""The kill switch's commands: `kill`, `pause`, `approve` and `release`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any
from urllib.parse import quote

import typer

from loopstop_cli import reach
from loopstop_cli.option_groups import with_groups
from loopstop_cli.remote import AsJson, Url, ask, author, local_time, seconds_in, whom
from loopstop_cli.terminal import Failure, plural, show_json

WhyLifted = Annotated[str | None, typer.Option(help="Why, for the audit log.")]


class Then(StrEnum):
    KILL = "kill"
    RESUME = "resume"


@dataclass(frozen=True)
class Ordering:
    """Whom an order is for, and how it is given and followed."""

    session: Annotated[str | None, typer.Argument(help="A session's id.", show_default=False)] = None
    everything: Annotated[bool, typer.Option("--all", help="Every agent.")] = False
    agent: Annotated[str | None, typer.Option(help="Only this agent, and those that it started.")] = None
    service: Annotated[
        str | None, typer.Option(help="Only this service, and the agents that it started.")
    ] = None
    user: Annotated[str | None, typer.Option(help="Only this user's sessions.")] = None
    resource: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE", help="Only processes with this resource attribute. May be repeated."
        ),
    ] = None
    reason: Annotated[
        str | None, typer.Option(help="Why. The agents are told this. A terminal asks for it.")
    ] = None
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before --all.")] = False
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what it would reach, and change nothing.")
    ] = False
    wait: Annotated[
        bool, typer.Option("--wait", help="Follow it until all have confirmed, or exit with 1.")
    ] = False
    timeout: Annotated[str, typer.Option(metavar="TIME", help="How long --wait waits.")] = "30s"
    as_json: AsJson = False
    url: Url = None


@with_groups
def kill(
    how: Ordering,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="Lift it after, say, 15m.")
    ] = None,
) -> None:
    """Order agents to stop. The order holds until it is released or expires."""

    def told(order: Any) -> tuple[str, str]:
        return f"Ordered a stop to {whom(order)}.", f"To undo: loopstop release {order['id']}"

    _order(how, "stop", "/kills", {"expires_in_seconds": seconds_in(duration)}, told)


@with_groups
def pause(
    how: Ordering,
    duration: Annotated[str, typer.Option("--for", metavar="TIME", help="How long it waits.")] = "10m",
    then: Annotated[Then, typer.Option(help="What happens if nobody approves by then.")] = Then.KILL,
) -> None:
    """Hold agents at their next call, until someone approves or kills them."""

    def told(order: Any) -> tuple[str, str]:
        fate = "is killed" if then is Then.KILL else "goes on"
        return (
            f"Paused {whom(order)}. At {local_time(order['waits_until'])} it {fate}.",
            f"To let it go on: loopstop approve {order['id']}",
        )

    _order(how, "pause", "/pauses", {"seconds": seconds_in(duration), "then": then}, told)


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


def _order(
    how: Ordering, verb: str, path: str, terms: dict[str, Any], told: Callable[[Any], tuple[str, str]]
) -> None:
    """`told` says what was done, and how to undo it."""
    match, patience = _match(how, verb), seconds_in(how.timeout, "--timeout")
    if how.dry_run:
        reach.show_preview(how.url, match, how.as_json)
        return
    if how.everything and not how.yes:
        _confirm_everything(how.url, verb)
    body = {"match": match, "reason": _reason(how.reason), "author": author(), **terms}
    order = ask(how.url, "POST", path, json=body)
    if not how.as_json:
        done, undo = told(order)
        hint = [] if how.wait else [f"To see who has confirmed it: loopstop orders {order['id']}"]
        print(done, *hint, undo, sep="\n", flush=True)
    reach.warn_if_unknown(how.url, order)
    if how.wait and patience:
        reach.wait_for(how.url, order, patience, how.as_json)
    elif how.as_json:
        show_json(order)


def _match(how: Ordering, verb: str) -> dict[str, Any]:
    named = {"session": how.session, "agent": how.agent, "service": how.service, "user": how.user}
    match: dict[str, Any] = {key: value for key, value in named.items() if value is not None}
    for key in match:
        if not match[key]:
            raise Failure(f"the {key} is empty, as an unset variable would leave it")
    for pair in how.resource or ():
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise Failure(f"--resource takes KEY=VALUE, such as service.version=1.4.2, not '{pair}'")
        if match.setdefault("resource", {}).setdefault(key, value) != value:
            raise Failure(f"--resource gives {key} two values, and no process could have both")
    if bool(match) == how.everything:
        raise Failure(
            f"say whom to {verb}: a session, --agent, --service, --user, --resource, or --all by itself"
        )
    return match or {"all": True}


def _confirm_everything(url: str | None, verb: str) -> None:
    if not sys.stdin.isatty():
        raise Failure(f"--all would {verb} every agent, and there is no terminal to ask on: add --yes")
    print(reach.extent(reach.preview(url, {"all": True})), file=sys.stderr)
    typer.confirm(f"{verb.capitalize()} every agent, and those that start later?", abort=True, err=True)


def _reason(given: str | None) -> str:
    if given and given.strip():
        return given
    if not sys.stdin.isatty():
        raise Failure("an order needs a reason: add --reason")
    return str(typer.prompt("Reason", err=True))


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
