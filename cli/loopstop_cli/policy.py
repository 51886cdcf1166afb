"""`loopstop policy`: looking at a policy, and changing the server's."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from loopstop_cli.remote import AsJson, Url, ask, author, local_time
from loopstop_cli.terminal import Failure, chosen_policy, plural, show_table
from loopstop_detection.text import printable

app = typer.Typer(
    help="Look at a policy, or change the server's.", no_args_is_help=True, rich_markup_mode=None
)

Which = Annotated[
    str, typer.Argument(envvar="LOOPSTOP_POLICY", metavar="[NAME|FILE]", help="A preset or a TOML file.")
]

_NOTE = "#: "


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


@app.command()
def status(as_json: AsJson = False, url: Url = None) -> None:
    """Print the server's policy as a file to edit and push, with who set it and any edit that is refused."""
    current = ask(url, "GET", "/policy")
    if as_json:
        print(json.dumps(current))
        return
    notes = [
        f"Version {current['version']}, hash {current['hash']}, since {local_time(current['at'])}",
        f"By {current['author']}: {current['reason']}",
    ]
    notes += [_held_by(holders, current["version"]) for holders in current["holders"]]
    if refused := current["refused"]:
        notes.append(f"REFUSED at {local_time(refused['at'])}: {refused['file']}: {refused['cause']}")
    # Those of an earlier `status` come back with a text that was edited and pushed.
    lines = [line for line in current["text"].splitlines(keepends=True) if not line.startswith(_NOTE)]
    text = "".join([*(f"{_NOTE}{printable(note)}\n" for note in notes), *lines])
    typer.echo(text.encode(), nl=not text.endswith("\n"))


@app.command()
def push(
    policy: Annotated[str, typer.Argument(metavar="NAME|FILE", help="A preset or a TOML file.")],
    reason: Annotated[str, typer.Option(help="Why, for the audit log.", show_default=False)],
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Replace the server's policy, also for running sessions and the agents that follow it."""
    from loopstop_detection.policy import PRESETS, PolicyError, as_text

    # The server judges it, since it may know keys that this command does not.
    try:
        text = f'extends = "{policy}"\n' if policy in PRESETS else as_text(Path(policy).read_bytes())
    except FileNotFoundError:
        raise Failure(f"the policy {policy} is no file and no preset ({', '.join(PRESETS)})") from None
    except OSError as error:
        raise Failure(f"cannot read the policy {policy}: {error.strerror}") from None
    except PolicyError as error:
        raise Failure(f"cannot use the policy {policy}: {error}") from None
    _tell(ask(url, "PUT", "/policy", json={"text": text, "reason": reason, "author": author()}), as_json)


@app.command()
def history(
    limit: Annotated[int, typer.Option(min=1, max=100)] = 20, as_json: AsJson = False, url: Url = None
) -> None:
    """List the versions of the server's policy, the newest first."""
    versions = ask(url, "GET", "/policy/versions", params={"limit": limit})
    if as_json:
        print(json.dumps(versions))
        return
    show_table(
        ("Version", "When", "By", "Reason", "Changes"),
        ((str(v["version"]), local_time(v["at"]), v["author"], v["reason"], v["changes"]) for v in versions),
    )


@app.command()
def restore(
    version: Annotated[int, typer.Argument(min=1, help="As `history` lists it.", show_default=False)],
    reason: Annotated[str | None, typer.Option(help="Why, for the audit log.")] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Put an earlier version of the server's policy in force again."""
    body = {"version": version, "reason": reason or f"back to version {version}", "author": author()}
    _tell(ask(url, "POST", "/policy/restore", json=body), as_json)


def _held_by(holders: dict[str, Any], in_force: int) -> str:
    words = {
        in_force: "this version",
        None: "a policy of its own",
        0: "NO POLICY, as it cannot read this one",
    }
    held = words.get(holders["version"], f"version {holders['version']}")
    return f"{holders['service']} ({plural(holders['processes'], 'process', 'processes')}) holds {held}"


def _tell(current: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(current))
        return
    print(f"Version {current['version']} is in force: {printable(current['changes'])}.")
    if current["version"] > 1:
        print(f"To undo: loopstop policy restore {current['version'] - 1}")
