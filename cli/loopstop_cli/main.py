"""The commands, gathered."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from loopstop_cli import (
    analyze,
    backtest,
    backups,
    control,
    deletion,
    doctor,
    exemptions,
    history_lists,
    listings,
    policy,
    run,
    serve,
    transfer,
)
from loopstop_cli.demo.command import demo
from loopstop_cli.terminal import Failure, complain

app = typer.Typer(
    name="loopstop",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(doctor.doctor)
app.command()(serve.serve)
app.command()(analyze.analyze)
app.command()(backtest.backtest)
app.command("import")(transfer.import_)
app.command()(transfer.export)
for command in (
    history_lists.sessions,
    history_lists.loops,
    listings.watch,
    control.kill,
    control.release,
    control.pause,
    control.approve,
    listings.orders,
    exemptions.observe,
    exemptions.exempt,
    listings.audit,
    deletion.delete,
    backups.backup,
    backups.restore,
):
    app.command()(command)
app.add_typer(policy.app, name="policy")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"loopstop {version('loopstop')}")
        raise typer.Exit


@app.callback()
def loopstop(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Trace LLM agents, find their loops, and stop them."""


def main() -> None:
    try:
        app(prog_name="loopstop")
    except Failure as failure:
        complain(str(failure))
        sys.exit(failure.exit_code)
