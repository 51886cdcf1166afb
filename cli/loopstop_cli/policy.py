"""`loopstop policy show` and `loopstop policy check`."""

from typing import Annotated

import typer

from loopstop_cli.terminal import chosen_policy
from loopstop_detection.text import printable

app = typer.Typer(help="Look at a policy, or check a file.", no_args_is_help=True, rich_markup_mode=None)

Which = Annotated[
    str, typer.Argument(envvar="LOOPSTOP_POLICY", metavar="[NAME|FILE]", help="A preset or a TOML file.")
]


@app.command()
def show(policy: Which = "default") -> None:
    """Print every setting of a policy, as a file that gives the same policy."""
    import tomli_w

    chosen = chosen_policy(policy)
    typer.echo(f"# Hash {chosen.hash}\n{tomli_w.dumps(chosen.as_table())}".encode(), nl=False)


@app.command()
def check(policy: Which = "default") -> None:
    """Say whether a policy can be used, and if not, why. Exits with 1 if it cannot."""
    chosen = chosen_policy(policy)
    print(f"{printable(policy)} is a valid policy (mode {chosen.mode}, hash {chosen.hash}).")
