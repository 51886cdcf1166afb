"""`loopstop backtest`."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from loopstop_cli.meter import Meter
from loopstop_cli.remote import AsJson, Url, seconds_in
from loopstop_cli.terminal import chosen_policy, plural


class Against(StrEnum):
    RECORDED = "recorded"
    CURRENT = "current"


def backtest(
    policy: Annotated[str, typer.Option(metavar="NAME|FILE", help="The policy to try.", show_default=False)],
    since: Annotated[str, typer.Option(help="Sessions heard from within this time.")] = "7d",
    service: Annotated[str | None, typer.Option(help="Only the sessions of this service.")] = None,
    against: Annotated[
        Against, typer.Option(help="What was enforced at the time, or what the server's policy would do.")
    ] = Against.RECORDED,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Replay stored sessions under a policy, and list those that it would kill, pause or spare.

    It changes nothing, and a viewer's token is enough.
    """
    from loopstop_cli import backtest_text
    from loopstop_cli.backtest_totals import Totals, notes
    from loopstop_cli.store import Store, UnknownSession
    from loopstop_detection.backtest import compare
    from loopstop_detection.orders import Order

    proposed, seconds, totals = chosen_policy(policy), seconds_in(since, "--since"), Totals()
    with Meter() as meter:
        store = Store(url, meter)
        current = store.policy()
        # Each session is printed and forgotten, so even the JSON is written piece by piece.
        if as_json:
            meter.echo('{"sessions": [')
        for listed in store.sessions(seconds, service):
            meter.show(f"Replayed {plural(totals.sessions, 'session')}, {totals.changes.total():,} changed")
            try:
                one = store.recording(*listed)
            except UnknownSession:
                # It was deleted since it was listed.
                continue
            orders = [Order.model_validate(order) for order in one.orders]
            compared = compare(
                *(one.session_id, one.steps, one.live_findings, orders),
                current=current,
                proposed=proposed,
                against="recorded" if against is Against.RECORDED else "current",
            )
            if compared.change and as_json:
                meter.echo("," * bool(totals.changes) + json.dumps(compared.model_dump(mode="json")))
            elif compared.change:
                meter.echo("\n".join(backtest_text.session(compared)) + "\n")
            totals.add(compared)
        caveats = list(notes(totals, proposed, current))
        if as_json:
            policies = {"current": current.hash, "proposed": proposed.hash}
            rest = {"against": against, "policies": policies, "totals": totals.as_json(), "notes": caveats}
            meter.echo(f"], {json.dumps(rest).removeprefix('{')}")
        else:
            scope = f"of the last {since}" + (f" in {service}" if service else "")
            meter.echo("\n".join(backtest_text.summary(totals, scope, against is Against.RECORDED, caveats)))
