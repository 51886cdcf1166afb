"""Asking a server, and putting its answers into words."""

import getpass
import os
import re
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loopstop_cli.terminal import Failure, plural
from loopstop_detection.text import printable

if TYPE_CHECKING:
    from loopstop._internal.client import ServerError
    from loopstop._internal.servers import Errands

Url = Annotated[
    str | None,
    typer.Option(
        envvar="LOOPSTOP_URL",
        help="The server, or a cluster's nodes with commas between. [default: http://127.0.0.1:4318]",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def seconds_in(duration: str | None, option: str = "--for") -> float | None:
    if duration is None:
        return None
    parts = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd])", duration)
    if not parts or not float(parts[1]):
        raise Failure(f"{option} takes a time such as 90s, 15m, 1h or 2d, not '{duration}'")
    return float(parts[1]) * _SECONDS[parts[2]]


@cache
def client_for(url: str | None) -> "Errands":
    """Kept, so that one command stays with one node for as long as that answers."""
    from loopstop._internal.servers import Errands, Servers
    from loopstop._internal.settings import DEFAULT_URL, checked_urls

    token = os.environ.get("LOOPSTOP_TOKEN", "").strip()
    # A header is in Latin-1.
    if not token.isprintable() or any(ord(one) > 0xFF for one in token):
        raise Failure(
            "LOOPSTOP_TOKEN holds a character that cannot be sent, such as a curly quote or a line break"
        )
    try:
        return Errands(Servers(checked_urls(url or DEFAULT_URL), token))
    except ValueError as error:
        raise Failure(str(error)) from None


def failure_of(error: "ServerError") -> Failure:
    # Each route words its own 404, so these bare words mean that there is no route.
    if (error.status, str(error)) == (404, "Not Found"):
        return Failure(
            "the server has no such route: give its URL with no path, such as http://127.0.0.1:4318"
        )
    advice = "" if error.status else "; start one with `loopstop serve`, or set LOOPSTOP_URL"
    return Failure(f"{error}{advice}")


def ask(url: str | None, method: str, path: str, **options: Any) -> Any:
    from loopstop._internal.client import ServerError

    client = client_for(url)
    try:
        return client.request(method, f"/api/v1{path}", **options).json()
    except ServerError as error:
        raise failure_of(error) from None
    except ValueError:
        raise Failure(f"what answers at {client.url} is not Loopstop") from None


def whom(order: dict[str, Any]) -> str:
    if order["match"]["all"]:
        return "everything"
    named = [f"{key} {value}" for key, value in order["match"].items() if value and key != "resource"]
    whom = ", ".join(named + [f"{key}={value}" for key, value in (order["match"]["resource"] or {}).items()])
    return printable(f"{plural(len(order['runs']), 'run')} of {whom}" if order["runs"] else whom)


def local_time(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M:%S}"


def author() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "cli"
