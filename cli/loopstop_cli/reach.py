"""Putting an order's reach into words: what it would stop, and what has stopped."""

import sys
import time
from typing import Any
from urllib.parse import quote

from loopstop_cli.remote import ask
from loopstop_cli.terminal import Failure, plural, show_json, show_table
from loopstop_detection.text import printable

_CONFIRMED = ("waiting", "stopped", "ended")
_POLL_SECONDS = 0.25
_ROWS = 50
_NAMES = 5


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


def of_order(url: str | None, order_id: str) -> Any:
    return ask(url, "GET", f"/orders/{quote(order_id, safe='')}/reach")


def wait_for(url: str | None, order: Any, seconds: float, as_json: bool) -> None:
    deadline, told = time.monotonic() + seconds, ""
    while _may_improve(reach := of_order(url, order["id"])) and time.monotonic() < deadline:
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


def show_progress(order: Any, reach: Any) -> None:
    print(_tally(order, reach))
    others = [target for target in reach["targets"] if target["state"] not in _CONFIRMED]
    _show_targets(others, reach["sessions"] - reach["confirmed"])
    for key, what in (("silent", "Connected, and yet to acknowledge"), ("out_of_touch", "Out of touch")):
        if names := reach[key]:
            more = f" and {len(names) - _NAMES:,} more" if len(names) > _NAMES else ""
            print(printable(f"{what}: {', '.join(names[:_NAMES])}{more}"))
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
    return bool(reach["silent"]) or any(target["state"] not in final for target in reach["targets"])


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
