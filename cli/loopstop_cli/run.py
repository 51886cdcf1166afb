"""`loopstop run`."""

import os
import re
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import loopstop
from loopstop._internal import lifecycle
from loopstop_cli.terminal import Failure, complain

_BOOTSTRAP = Path(loopstop.__file__).parent / "_internal" / "bootstrap"


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    observe: Annotated[bool, typer.Option("--observe", help="Report loops, but stop none.")] = False,
    policy: Annotated[
        str | None,
        typer.Option(
            envvar="LOOPSTOP_POLICY",
            metavar="NAME|FILE",
            help="A preset or a TOML file. [default: the server's policy, or else `default`]",
        ),
    ] = None,
    record: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Add the trace to a file: JSON Lines if it ends in .jsonl or .json."
        ),
    ] = None,
    service: Annotated[
        str | None, typer.Option(help="The name in reports and orders. [default: the script's name]")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            help="The server, several, or 'off'. [default: LOOPSTOP_URL, or the local one if it runs]"
        ),
    ] = None,
    privacy: Annotated[
        str | None,
        typer.Option(
            metavar="mask|hash|off",
            help="Export content with secrets masked, only hashes, or all of it. [default: mask]",
        ),
    ] = None,
    mask: Annotated[
        list[str] | None, typer.Option(metavar="REGEX", help="One more secret to mask. May be repeated.")
    ] = None,
) -> None:
    """Run an unchanged Python agent, traced, and stop it if it loops.

    The exit code is the command's own, or 3 when a kill ends it.
    """
    if lifecycle.is_disabled():
        _become(command, os.environ)
    from loopstop._internal import recording
    from loopstop._internal.settings import read_settings
    from loopstop_detection.policy import PRESETS

    # A mistake is cheaper to hear of now than from inside the agent.
    try:
        settings = read_settings(url=url, policy=policy, record=record, privacy=privacy, mask=mask or ())
        if settings.record:
            recording.prepare(settings.record)
    except ValueError as error:
        raise Failure(str(error)) from None
    if any(pattern.splitlines() != [pattern] for pattern in mask or ()):
        raise Failure(r"a mask pattern must be one line: write \n for a line break")
    if flag := _isolating_flag(command):
        complain(f"Python's {flag} keeps Loopstop out, so this is NOT traced unless it calls loopstop.init()")

    passed_on = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_BOOTSTRAP), os.environ.get("PYTHONPATH")])),
        "LOOPSTOP_POLICY": str(Path(policy).absolute()) if policy and policy not in PRESETS else policy,
        "LOOPSTOP_OBSERVE": "1" if observe else None,
        "LOOPSTOP_RECORD": str(settings.record) if settings.record else None,
        "LOOPSTOP_URL": url,
        "LOOPSTOP_PRIVACY": privacy,
        "LOOPSTOP_MASK": "\n".join(pattern.pattern for pattern in settings.privacy.patterns),
        "OTEL_SERVICE_NAME": service,
    }
    environment = {**os.environ, **{name: value for name, value in passed_on.items() if value}}
    environment.pop("LOOPSTOP_RUN_STARTED", None)
    _become(command, environment)


def _become(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # The command takes this process's place, so signals, the terminal and the exit code are its own.
        os.execvpe(command[0], command, environment)
    except (FileNotFoundError, ValueError):
        raise Failure(f"command not found: {command[0]}", exit_code=127) from None
    except OSError as error:
        raise Failure(f"cannot run {command[0]}: {error.strerror}", exit_code=126) from None


def _isolating_flag(command: list[str]) -> str | None:
    if re.fullmatch(r"python[\d.]*", Path(command[0]).name):
        for argument in command[1:]:
            if not re.fullmatch(r"-[bBdEiIOPqsSuvx]+", argument):
                break
            if found := re.search("[EIS]", argument):
                return f"-{found.group()}"
    return None
