"""The commands that only look: `orders`, `audit` and `watch`."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import quote

import typer

from loopstop_cli import reach
from loopstop_cli.remote import AsJson, Url, ask, local_time, whom
from loopstop_cli.terminal import Failure, complain, show_json, show_table
from loopstop_detection.text import printable

_WATCH_SECONDS = 0.5
# `policy history` has the rest, which here would push every other row's reason off the screen.
_DETAIL_SHOWN = 80


def orders(
    order_id: Annotated[
        str | None,
        typer.Argument(metavar="[ORDER]", help="Show who has confirmed this one, and who has not."),
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List the kills, pauses, open breakers and exemptions that stand."""
    if order_id is not None:
        _show_order(url, order_id, as_json)
        return
    standing = ask(url, "GET", "/orders")
    if as_json:
        show_json(standing)
    elif not standing:
        print("No orders stand.")
    else:
        headings = ("Order", "Effect", "On", "Since", "Until", "By", "Received", "Stopped", "Reason")
        show_table(headings, map(_order_row, standing))


def audit(
    limit: Annotated[int, typer.Option(min=1, max=10_000)] = 20, as_json: AsJson = False, url: Url = None
) -> None:
    """List who gave or lifted each order or changed the policy, when and why, the newest first."""
    entries = ask(url, "GET", "/audit", params={"limit": limit})
    if as_json:
        show_json(entries)
    elif not entries:
        print("No order has been given.")
    else:
        show_table(("When", "Action", "Order", "On", "By", "Reason"), map(_audit_row, entries))


def watch(
    last: Annotated[int, typer.Option(min=0, help="Begin with this many from before.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    url: Url = None,
) -> None:
    """Show findings, kills, pauses and breakers as they happen, until Ctrl-C."""
    notices = ask(url, "GET", "/notices")
    after, is_away = (notices[-1]["number"] if notices else 0), False
    notices = notices[max(0, len(notices) - last) :]
    if not as_json:
        print("Watching. Ctrl-C ends it.", flush=True)
    with suppress(KeyboardInterrupt):
        while True:
            for notice in notices:
                _show_notice(notice, as_json)
                after = notice["number"]
            time.sleep(_WATCH_SECONDS)
            try:
                notices, is_away = ask(url, "GET", "/notices", params={"after": after}), False
            except Failure as failure:
                if not is_away:
                    complain(f"{failure.__context__ or failure}. Trying again.")
                notices, is_away = [], True


def _show_order(url: str | None, order_id: str, as_json: bool) -> None:
    if not order_id:
        raise Failure("the order's id is empty")
    order = ask(url, "GET", f"/orders/{quote(order_id, safe='')}")
    progress = reach.of_order(url, order_id) if order["effect"] in ("kill", "pause") else None
    if as_json:
        show_json(order | {"reach": progress})
        return
    given = f"by {order['author']} at {local_time(order['created_at'])}, {order['state']}"
    print(printable(f"{_effect(order).capitalize()} on {whom(order)}, {given}: {order['reason']}"))
    if progress:
        reach.show_progress(order, progress)


def _show_notice(notice: Any, as_json: bool) -> None:
    if as_json:
        show_json(notice)
        return
    where = "".join(f"{notice[key]}  " for key in ("service", "session") if notice[key])
    what = f"{notice['type']:<7}  {notice['by']}  {where}{notice['message']}"
    print(printable(f"{local_time(notice['at'])}  {what}  [{notice['command']}]"), flush=True)


def _order_row(order: Any) -> tuple[str, ...]:
    heard = order["acknowledgements"]
    received = {one["process"] for one in heard}
    stopped = {one["session"] for one in heard if one["state"] in ("stopped", "waiting")}
    until = order["waits_until"] if _is_waiting(order) else order["expires_at"]
    return (
        *(order["id"], _effect(order), whom(order), local_time(order["created_at"])),
        *(local_time(until) if until else "no end", order["author"]),
        *(str(len(received)), str(len(stopped)), order["reason"]),
    )


def _audit_row(entry: Any) -> tuple[str, ...]:
    order = entry["order"]
    about = (order["id"], whom(order)) if order else ("", printable(entry["detail"], _DETAIL_SHOWN))
    return local_time(entry["at"]), entry["action"], *about, entry["author"], entry["reason"]


def _effect(order: Any) -> str:
    if order["waits_until"] and not _is_waiting(order) and order["state"] == "standing":
        return "pause, timed out" if order["effect"] == "pause" else "block, on trial"
    return str(order["effect"])


def _is_waiting(order: Any) -> bool:
    return bool(order["waits_until"]) and datetime.fromisoformat(order["waits_until"]) > datetime.now(UTC)
