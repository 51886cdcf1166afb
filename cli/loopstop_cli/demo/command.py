"""The `demo` command."""

import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from loopstop_cli.demo import fleet
from loopstop_cli.remote import ask
from loopstop_cli.terminal import SERVER_MODULES, Failure, plural, require_server_extra

_CAST = """\
Five agent processes start under `loopstop run`. They use the real openai client, but
the model is scripted and runs on this machine: no API key, no cost.

  researcher, coder   healthy; the coder runs the same test command seven times
  searcher            repeats one search
  planner, reviewer   hand one job back and forth, which only the server can see
"""
_LOOPING = ("searcher", "planner", "reviewer")
_STOPPED = "Loopstop stopped this agent: "


def demo(
    once: Annotated[bool, typer.Option("--once", help="Exit when the agents are done.")] = False,
    url: Annotated[
        str | None,
        typer.Option(help="Use this server and LOOPSTOP_TOKEN, and exit. [default: a throwaway one]"),
    ] = None,
) -> None:
    """Watch a small fleet of agents finish or be stopped. Needs no API key: the model is scripted."""
    require_server_extra("demo", (*SERVER_MODULES, "openai"))
    # So that these also end the child processes and remove the data.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    if url:
        _visit(url)
        return
    with tempfile.TemporaryDirectory(prefix="loopstop-demo-") as folder, fleet.server(Path(folder)) as url:
        typer.echo(f"A Loopstop server is listening on {url}, with throwaway data in {folder}.\n\n{_CAST}")
        surprises = _run_fleet(url, {})
        _show_reports(url)
        _insist_on_none(surprises)
        if not once:
            with suppress(KeyboardInterrupt):
                typer.echo(
                    f"The dashboard is at {url} until Ctrl-C. In another terminal, try:\n\n"
                    f"  {_program()} sessions --url {url}\n  {_program()} orders --url {url}"
                )
                signal.pause()


def _visit(url: str) -> None:
    ask(url, "GET", "/check")
    typer.echo(_CAST)
    _insist_on_none(_run_fleet(url, {"LOOPSTOP_TOKEN": os.environ.get("LOOPSTOP_TOKEN", "")}))
    typer.echo("\nTheir sessions are in the server's dashboard.")


def _insist_on_none(surprises: list[str]) -> None:
    if surprises:
        raise Failure(f"the demo did not go as scripted for: {', '.join(surprises)}")


def _run_fleet(url: str, settings: dict[str, str]) -> list[str]:
    """Show each agent's end. Returns the names of those that did not end as they should."""
    from loopstop.testing import ScriptedModel
    from loopstop_cli.demo.script import Script

    script, surprises = Script(), []
    with ScriptedModel(script) as model:
        for outcome in fleet.run_agents(url, model.environment | settings):
            reasons = [line for line in outcome.complaints.splitlines() if line.startswith(_STOPPED)]
            if reasons:
                word, colour, detail = "stopped ", "red", reasons[0].removeprefix(_STOPPED)
            elif outcome.exit_code == 0:
                word, colour, detail = "finished", "green", outcome.answer
            else:
                word, colour, detail = "failed  ", "yellow", outcome.complaints
            requests = plural(script.requests[outcome.name], "model request")
            typer.echo(
                f"{typer.style(word, fg=colour, bold=True)} {outcome.name}, after {requests}: {detail}"
            )
            if word.strip() != ("stopped" if outcome.name in _LOOPING else "finished"):
                surprises.append(outcome.name)
    return surprises


def _show_reports(url: str) -> None:
    from loopstop._internal.client import Client, ServerError
    from loopstop_cli.postmortem_text import in_brief
    from loopstop_detection.report import Report

    typer.echo("\nWhat the server has stored:\n")
    client = Client(url, token=None)
    try:
        for summary in reversed(client.request("GET", "/api/v1/sessions").json()):
            stored = client.request("GET", f"/api/v1/sessions/{summary['session_id']}").json()
            lines = list(in_brief(Report.model_validate(stored)))
            for order in stored["orders"]:
                if stopped := sorted(
                    a["service"] for a in order["acknowledgements"] if a["state"] == "stopped"
                ):
                    lines.append(f"  pushed order {order['id']}, confirmed by {' and '.join(stopped)}")
            typer.echo("\n".join(lines) + "\n")
    except ServerError as error:
        raise Failure(str(error)) from None


def _program() -> str:
    return sys.argv[0] if Path(sys.argv[0]).name == "loopstop" else "loopstop"
