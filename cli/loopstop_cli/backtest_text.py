"""A backtest, for the terminal."""

from collections.abc import Iterator

import typer

from loopstop_cli.backtest_totals import FATES, SIDES, Totals
from loopstop_cli.terminal import plural
from loopstop_detection.backtest import Comparison, Outcome, Sequel
from loopstop_detection.findings import Action
from loopstop_detection.postmortem.wording import spent
from loopstop_detection.text import printable

_CHANGES = {
    "killed": ("would be killed", "red"),
    "paused": ("would be paused", "yellow"),
    "sooner": ("would be stopped sooner", "red"),
    "later": ("would be stopped later", "green"),
    "spared": ("would be spared", "green"),
    "unknown": ("cannot be replayed", "yellow"),
}
_SIDES = dict(zip(SIDES, ("At the time", "Server's policy", "This policy"), strict=True))
_FATES = ("Killed", "Paused", "Only observed", "Untouched")
_WIDTH = 17


def session(one: Comparison) -> Iterator[str]:
    assert one.change
    words, colour = _CHANGES[one.change]
    services = f" ({', '.join(one.services)})" if one.services else ""
    yield f"{printable(one.session_id + services)}: {typer.style(words, fg=colour, bold=True)}"
    ran = f"{'stopped by an order after' if one.was_stopped else 'ran'} {plural(one.steps, 'step')}"
    if one.recorded and not one.recorded.is_enforced:
        recorded = f"{ran}; {_outcome(one.recorded)}"
    else:
        recorded = _outcome(one.recorded) if one.recorded else ran
    because = f": {one.proposed.message}" if one.proposed else f" in the {plural(one.steps, 'recorded step')}"
    rows = [
        (_SIDES["proposed"], _outcome(one.proposed) + because),
        (
            _SIDES["recorded"],
            recorded + (f": {one.recorded.message}" if one.recorded and not one.proposed else ""),
        ),
        (_SIDES["current"], _outcome(one.current)),
    ]
    if one.sequel and one.proposed:
        rows += _sequel(one.sequel, one.proposed.action)
    yield from (f"  {label:{_WIDTH}}{printable(text)}" for label, text in rows)


def _outcome(outcome: Outcome | None) -> str:
    if outcome is None:
        return "no stop"
    what = f"{outcome.action} at step {outcome.step:,} ({outcome.detector})"
    return what if outcome.is_enforced else f"{what}, only observed"


def _sequel(sequel: Sequel, action: Action) -> Iterator[tuple[str, str]]:
    label, cost = "Would save" if action is Action.KILL else "Would hold up", sequel.cost
    if not cost.steps:
        yield label, "nothing that is on record"
        return
    yield label, spent(cost) if cost.tokens is None else f"{plural(cost.steps, 'step')}, {spent(cost)}"
    signs = [f"got {plural(sequel.new_results, 'new result')}"] if sequel.new_results else []
    if sequel.answer is not None:
        signs.append(f'ended with the reply "{printable(" ".join(sequel.answer.split()), 120)}"')
    doubt = "MAY BE A FALSE KILL: " * (action is Action.KILL)
    went_on = f"{doubt}it {'' if sequel.new_results else 'got nothing new, but '}{' and '.join(signs)}"
    yield "After that", went_on if signs else "no progress, and no final reply"


def summary(totals: Totals, scope: str, against_record: bool, notes: list[str]) -> Iterator[str]:
    yield printable(f"Replayed {plural(totals.sessions, 'session')} {scope}.")
    if totals.sessions:
        yield " " * (2 + _WIDTH) + "  ".join(_FATES)
        for side, label in _SIDES.items():
            cells = (
                f"{totals.fates[side, fate]:{len(name)},}" for fate, name in zip(FATES, _FATES, strict=True)
            )
            yield f"  {label:{_WIDTH}}{'  '.join(cells)}"
        changes = [
            f"{totals.changes[one]:,} {words}" for one, (words, _) in _CHANGES.items() if totals.changes[one]
        ]
        baseline = "what was enforced at the time" if against_record else "the server's policy"
        yield f"Against {baseline}: {', '.join(changes) or 'nothing changes'}."
    if totals.saved.steps:
        yield f"The kills would have saved {spent(totals.saved)}."
    if totals.suspect:
        yield (
            f"{totals.suspect:,} of the kills may be false: {totals.progressed:,} went on to new results, "
            f"and {totals.suspect - totals.progressed:,} only to a final reply."
        )
    yield from (f"Note: {note}" for note in notes)
