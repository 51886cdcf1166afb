"""Putting an order's reach into words: what it would stop, and what has stopped."""

import sys
import time
from typing import Any
from urllib.parse import quote

from loopstop_cli.remote import ask, whom
from loopstop_cli.terminal import Failure, complain, plural, show_json, show_table
from loopstop_detection.text import printable

_CONFIRMED = ("waiting", "stopped", "ended")
_POLL_SECONDS = 0.25
_ROWS = 50
_NAMES = 5
_EARLY = "The server or the order is only seconds old, so more may yet report."


def preview(url: str | None, match: dict[str, Any]) -> Any:
    pairs = [f"{key}={value}" for key, value in match.get("resource", {}).items()]
    return ask(url, "GET", "/reach", params=match | {"resource": pairs})


def extent(reach: Any) -> str:
    sessions, processes = plural(reach["sessions"], "session"), _processes(reach["processes"])
    return f"It would reach {sessions} at work, {processes} connected, and whatever matches later."


def show_preview(url: str | None, match: dict[str, Any], as_json: bool) -> None:
    reach = preview(url, match)
    if as_json:
        show_json(reach)
        return
    print(f"{extent(reach)} Nothing was ordered.")
    _show_targets(reach["targets"], reach["sessions"])
    _show_doubt(reach)


def warn_if_unknown(url: str | None, order: Any) -> None:
    """A misspelled name makes a valid order, which stops nobody."""
    match = {key: value for key, value in order["match"].items() if value}
    try:
        if session := match.get("session"):
            if not preview(url, {"session": session})["sessions"]:
                stored = ask(url, "GET", f"/sessions/{quote(session, safe='')}", seconds=2)["session_id"]
                if stored != session:
                    complain(f"'{session}' is an old trace of the session '{stored}'. Give that id instead.")
        elif process := {key: match[key] for key in ("service", "resource") if key in match}:
            reach = preview(url, process)
            if not (reach["processes"] or reach["sessions"] or reach["out_of_touch"] or reach["early"]):
                complain(
                    f"no process that the server knows fits {whom(order)}. The order holds if one starts."
                )
    except Failure as failure:
        if getattr(failure.__context__, "status", None) == 404:
            complain(f"the server has no spans of a session '{session}'. The order holds if one starts.")


def of_order(url: str | None, order_id: str) -> Any:
    return ask(url, "GET", f"/orders/{quote(order_id, safe='')}/reach")


def wait_for(url: str | None, order: Any, seconds: float, as_json: bool) -> None:
    deadline, told = time.monotonic() + seconds, ""
    while _may_improve(reach := _patiently(url, order["id"], deadline)) and time.monotonic() < deadline:
        if sys.stderr.isatty() and told != (told := _tally(order, reach)):
            print(f"{told} Waiting...", file=sys.stderr)
        time.sleep(_POLL_SECONDS)
    if as_json:
        show_json(order | {"reach": reach})
    else:
        show_progress(order, reach)
    if not reach["settled"]:
        raise Failure(
            f"not all have confirmed. The order stands, and `loopstop orders {order['id']}` follows it"
        )


def _patiently(url: str | None, order_id: str, deadline: float) -> Any:
    """The order is given, so a server that is restarting is no reason to stop following it."""
    while True:
        try:
            return of_order(url, order_id)
        except Failure as failure:
            if not getattr(failure.__context__, "may_pass", False):
                raise
            if time.monotonic() >= deadline:
                raise Failure(
                    f"order {order_id} was given, but cannot be followed: {failure.__context__}"
                ) from None
        time.sleep(_POLL_SECONDS)


def show_progress(order: Any, reach: Any) -> None:
    print(_tally(order, reach))
    others = [target for target in reach["targets"] if target["state"] not in _CONFIRMED]
    _show_targets(others, reach["sessions"] - reach["confirmed"])
    for key, what in (("silent", "Connected, and yet to acknowledge"), ("out_of_touch", "Out of touch")):
        if names := reach[key]:
            more = f" and {len(names) - _NAMES:,} more" if len(names) > _NAMES else ""
            print(printable(f"{what}: {', '.join(names[:_NAMES])}{more}"))
    _show_doubt(reach)
    sys.stdout.flush()


def _tally(order: Any, reach: Any) -> str:
    holding = reach["processes"] - len(reach["silent"])
    processes = f"{holding:,} of {_processes(reach['processes'])} had the order."
    if not reach["sessions"]:
        return f"No session that it matches was at work. {processes}"
    done = "paused" if order["effect"] == "pause" else "stopped"
    return f"{reach['confirmed']:,} of {reach['sessions']:,} confirmed {done}. {processes}"


def _may_improve(reach: Any) -> bool:
    final = (*_CONFIRMED, "not_stoppable")
    # The list is cut, with the worst first, so unstoppable senders can hide all the rest.
    is_hidden = reach["sessions"] - reach["confirmed"] > len(reach["targets"])
    is_open = is_hidden or any(target["state"] not in final for target in reach["targets"])
    return bool(is_open or reach["early"] or reach["silent"])


def _show_doubt(reach: Any) -> None:
    if nodes := reach["absent_nodes"]:
        print(printable(f"More may be at work, as these nodes have not answered: {'; '.join(nodes)}"))
    elif reach["early"]:
        print(_EARLY)


def _show_targets(targets: list[Any], total: int) -> None:
    if targets:
        show_table(
            ("Session", "State", "Services", "Processes", "Why"),
            (
                (
                    *(one["session"], one["state"].replace("_", " ")),
                    *(", ".join(one["services"]), ", ".join(one["processes"]), one["detail"]),
                )
                for one in targets[:_ROWS]
            ),
        )
    if total > _ROWS:
        print(f"And {total - _ROWS:,} more. --json lists the first 1,000.")


def _processes(number: int) -> str:
    return plural(number, "process", "processes")
