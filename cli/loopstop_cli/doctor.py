"""`loopstop doctor`."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

import typer

from loopstop._internal import adapters, coverage, lifecycle
from loopstop_cli.remote import Url
from loopstop_cli.terminal import plural, show_table
from loopstop_detection.text import printable

if TYPE_CHECKING:
    from loopstop._internal.client import Client
    from loopstop._internal.settings import Settings

_Row = tuple[str, str, str, str]
# By the status of a server's answer.
_FIXES = {
    None: "loopstop serve",
    401: "export LOOPSTOP_TOKEN=<the server's token>",
    503: "read the server's log",
}


@dataclass(frozen=True)
class _Gap:
    what: str
    fix: str
    # False for what may well be meant, such as having no server.
    is_fault: bool = True


def doctor(url: Url = None) -> None:
    """Say what is traced and can be stopped in this Python, and how to close each gap.

    The exit code is 1 if something that is installed or configured does not work.
    """
    print(f"Python {sys.version.split()[0]} at {printable(sys.executable)}\n")
    rows: list[_Row] = []
    gaps = [*_check_libraries(rows), *_check_strangers(rows), *_check_python_on_path()]
    if rows:
        show_table(("Found", "Version", "Traced", "Stopped"), rows)
    else:
        print("Found no agent library. Functions with @loopstop.tool are still traced and stopped.")
        gaps.append(_Gap("Your agent may live in another Python.", _install_into("THAT-PYTHON"), False))
    print()
    gaps += _check_settings(url)
    for gap in gaps:
        print(f"\n{'Fault' if gap.is_fault else 'Note'}: {printable(gap.what)}\n  Fix: {printable(gap.fix)}")
    if any(gap.is_fault for gap in gaps):
        raise typer.Exit(1)


def _check_libraries(rows: list[_Row]) -> Iterator[_Gap]:
    for library in adapters.LIBRARIES:
        version = coverage.installed_version(library.distribution)
        if version is None:
            continue
        trouble = _trouble_with(library)
        if trouble:
            reach = ("not in full", "not in full")
            yield _Gap(f"{library.distribution} {version} {trouble}.", coverage.upgrade_command(library))
        elif library.is_client:
            reach = ("model calls, and tool calls from messages", "model calls, and @loopstop.tool functions")
        else:
            reach = ("agents, model calls and tool calls", "agents, model calls and tool calls")
        if not trouble and coverage.is_too_old(library, version):
            what = (
                f"{library.distribution} {version} is older than {library.since}, the oldest that is tested."
            )
            yield _Gap(what, coverage.upgrade_command(library), is_fault=False)
        rows.append((library.distribution, version, *reach))


def _trouble_with(library: adapters.Library) -> str | None:
    """Found by doing what an agent's process does."""
    try:
        import_module(library.module)
    except Exception as error:
        return f"cannot be imported ({type(error).__name__}: {error})"
    adapters.misfits.clear()
    try:
        adapters.adapt(library)
    except Exception as error:
        adapters.misfits.append(error)
    return next((f"does not fit its adapter ({type(one).__name__}: {one})" for one in adapters.misfits), None)


def _check_strangers(rows: list[_Row]) -> Iterator[_Gap]:
    for stranger in coverage.STRANGERS:
        if version := coverage.installed_version(stranger.distribution):
            under = ", or under a framework above" if stranger.is_client else ""
            only = f"only through the openai or anthropic client{under}"
            rows.append((stranger.distribution, version, only, "the same"))
            yield _Gap(
                f"{stranger.distribution} has no adapter.",
                "put @loopstop.tool on its tools, and run the agent inside `with loopstop.session():`",
                is_fault=False,
            )


def _check_python_on_path() -> Iterator[_Gap]:
    """`loopstop run -- python` starts that one, which need not be the one that Loopstop is in."""
    python = shutil.which("python") or shutil.which("python3")
    if python is None or os.path.dirname(python) == os.path.dirname(sys.executable):  # noqa: PTH120
        return
    try:
        has_it = not subprocess.run(
            [python, "-c", "import loopstop"], capture_output=True, timeout=30
        ).returncode
    except (OSError, subprocess.TimeoutExpired):
        has_it = False
    if not has_it:
        what = f"{python}, the Python on your PATH, lacks Loopstop. What it runs is not guarded."
        yield _Gap(what, _install_into(shlex.quote(python)), is_fault=False)


def _install_into(python: str) -> str:
    return f"in a clone of Loopstop, run {python} -m pip install ."


def _check_settings(url: str | None) -> Iterator[_Gap]:
    from loopstop._internal.settings import read_settings

    if lifecycle.is_disabled():
        yield _Gap("LOOPSTOP_DISABLED is set, so nothing is traced or stopped.", "unset LOOPSTOP_DISABLED")
    try:
        settings = read_settings(url=url)
    except ValueError as error:
        yield _Gap(f"The settings cannot be used: {error}.", "correct it; `env | grep ^LOOPSTOP_` lists them")
        return
    not_given = "the server's, or else default" if settings.urls else "default"
    print(f"Policy: {printable(os.environ.get('LOOPSTOP_POLICY') or not_given)}")
    print(f"Privacy: {settings.privacy.mode}")
    if settings.observes():
        fix = "unset LOOPSTOP_OBSERVE" if settings.observe else 'set mode = "enforce" in the policy'
        yield _Gap("Loops are reported, but not stopped.", fix, is_fault=False)
    yield from _check_server(settings)


def _check_server(settings: "Settings") -> Iterator[_Gap]:
    from loopstop._internal.client import Client, ServerError

    alone = "Loops are still stopped in the agent, but nothing is stored and no order arrives."
    if not settings.urls:
        print("Server: off")
        yield _Gap(f"The server is switched off. {alone}", "unset LOOPSTOP_URL", settings.fail_closed)
        return
    working, fixes = [], {}
    for url in settings.urls:
        try:
            client = Client(url, settings.token)
            answer = client.request("GET", "/api/v1/check", seconds=5).json()
            if not isinstance(answer, dict) or "allow" not in answer:
                raise ValueError
        except (ServerError, ValueError) as error:
            status = getattr(error, "status", 200)
            is_ours = status in (None, 401, 403, 503)
            print(f"Server: {printable(str(error) if is_ours else f'what answers at {url} is not Loopstop')}")
            fixes[url] = _FIXES.get(status, "export LOOPSTOP_URL=<the address that serve prints>")
        else:
            print(f"Server: answers at {printable(url)}")
            working.append((client, answer))
    if not working:
        then = "It is set to fail closed, so agents are refused." if settings.fail_closed else alone
        is_fault = settings.fail_closed or not settings.url_is_default
        yield _Gap(f"The server cannot be used. {then}", fixes[settings.urls[0]], is_fault)
        return
    for url, fix in fixes.items():
        yield _Gap(f"The server at {url} cannot be used, so agents turn to the others.", fix)
    yield from _check_orders(*working[0])


def _check_orders(client: "Client", answer: dict[str, object]) -> Iterator[_Gap]:
    from loopstop._internal.client import ServerError

    standing = [] if answer["allow"] else [answer["order"]]
    with suppress(ServerError):  # An agent's token cannot list them.
        orders = client.request("GET", "/api/v1/orders", seconds=5).json()
        standing = [order for order in orders if order["effect"] != "exempt"]
    if standing:
        what = f"{plural(len(standing), 'order stands', 'orders stand')}, and may refuse your agent."
        yield _Gap(what, "loopstop orders, then loopstop release ID", is_fault=False)
