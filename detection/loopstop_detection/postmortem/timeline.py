"""Folding a session's steps into a few rows."""

import math
from collections.abc import Hashable, Iterator, Sequence

from loopstop_detection.postmortem.episodes import Episode
from loopstop_detection.postmortem.shapes import StepView, Stretch
from loopstop_detection.postmortem.trail import Entry, cost_of
from loopstop_detection.postmortem.wording import count
from loopstop_detection.text import printable

_LONGEST_HEALTHY_LAP = 8
_SHORTEST_HEALTHY_FOLD = 12
_FEWEST_HEALTHY_LAPS = 3
_FEWEST_EXACT_LAPS = 3
_MOST_ROWS = 120
_SHOWN_BEFORE_A_LOOP = 2
_MOST_ROWS_BEFORE_A_LOOP = 6
_NAMES = 6
_GIST = 90


def stretches(entries: list[Entry], episodes: Sequence[Episode]) -> list[Stretch]:
    """A loop is one row, where it began, even if other agents' steps came between its own."""
    rows = [
        _stretch(one.wasted, _period(one.wasted), place) for place, one in enumerate(episodes) if one.wasted
    ]
    wasted = {number for row in rows for number in row.numbers}
    onsets = {row.numbers[0] for row in rows}
    between: list[list[Entry]] = [[]]
    for entry in entries:
        if entry.number in onsets:
            between.append([])
        elif entry.number not in wasted:
            between[-1].append(entry)
    healthy = [fold for steps in between[:-1] for fold in _lead_up(steps)] + list(_folded(between[-1]))
    if len(healthy) > _MOST_ROWS:
        size = 10 * math.ceil(sum(map(len, between)) / _MOST_ROWS / 5)
        healthy = [(steps[at : at + size], None) for steps in between for at in range(0, len(steps), size)]
    rows += [_stretch(steps, period, None) for steps, period in healthy]
    return sorted(rows, key=lambda row: row.numbers[0])


def gist(step: StepView) -> str:
    gave = f"asks for {', '.join(dict.fromkeys(step.asks_for))}" if step.asks_for else step.gave
    parts = (" ".join(text[: 4 * _GIST].split()) for text in (step.given, gave) if text)
    return " → ".join(printable(part, _GIST) for part in parts)


def _lead_up(steps: list[Entry]) -> list[tuple[list[Entry], int | None]]:
    """The loop has to be on the first screen, with the steps that set it off."""
    earlier = steps[:-_SHOWN_BEFORE_A_LOOP]
    folds = list(_folded(earlier))
    if len(folds) + _SHOWN_BEFORE_A_LOOP > _MOST_ROWS_BEFORE_A_LOOP:
        folds = [(earlier, None)]
    return folds + [([entry], None) for entry in steps[-_SHOWN_BEFORE_A_LOOP:]]


def _folded(steps: list[Entry]) -> Iterator[tuple[list[Entry], int | None]]:
    """Healthy work that comes in laps, such as paging, is folded too."""
    shapes, start = list(map(_shape, steps)), 0
    while start < len(steps):
        length, lap = 1, None
        for period in range(1, _LONGEST_HEALTHY_LAP + 1):
            end = start + period
            while end < len(steps) and shapes[end] == shapes[end - period]:
                end += 1
            whole = (end - start) // period * period
            if whole >= max(_SHORTEST_HEALTHY_FOLD, _FEWEST_HEALTHY_LAPS * period):
                length, lap = whole, period
                break
        yield steps[start : start + length], lap
        start += length


def _period(steps: list[Entry]) -> int | None:
    """By the calls themselves if those come round often, and else by their tools."""
    exact = _shortest_period([(_shape(entry), entry.signature) for entry in steps])
    if exact and len(steps) >= _FEWEST_EXACT_LAPS * exact:
        return exact
    shapes = list(map(_shape, steps))
    # The last reply may be the one that gives up.
    return _shortest_period(shapes) or (_shortest_period(shapes[:-1]) if len(shapes) > 1 else None)


def _shortest_period(items: Sequence[Hashable]) -> int | None:
    # The prefix function of Knuth, Morris and Pratt.
    borders = [0] * len(items)
    for index in range(1, len(items)):
        border = borders[index - 1]
        while border and items[index] != items[border]:
            border = borders[border - 1]
        borders[index] = border + (items[index] == items[border])
    period = len(items) - borders[-1]
    return period if 2 * period <= len(items) else None


def _shape(entry: Entry) -> Hashable:
    view = entry.view
    return view.kind, view.agent, view.name, tuple(view.asks_for)


def _stretch(steps: list[Entry], period: int | None, loop: int | None) -> Stretch:
    first, last = steps[0].number, steps[-1].number
    label = f"step {first:,}"
    if period:
        laps, rest = divmod(len(steps), period)
        label = f"steps {first:,} to {last:,}: {count(period, 'step')}, {laps:,} times"
        label += f", and {rest:,} more" if rest else ""
    elif len(steps) > 1:
        label = f"steps {first:,} to {last:,}: {count(len(steps), 'step')}"
    acts = [entry.view for entry in steps if entry.view.kind != "model"] or [entry.view for entry in steps]
    return Stretch(
        numbers=[entry.number for entry in steps],
        label=label,
        kind=steps[0].view.kind if len(steps) == 1 else "fold",
        agents=list(dict.fromkeys(entry.view.agent for entry in steps))[:_NAMES],
        names=list(dict.fromkeys(view.name or "model" for view in acts))[:_NAMES],
        gist=gist(acts[0]),
        failed=all(view.failed for view in acts),
        period=period,
        loop=loop,
        cost=cost_of(entry.view for entry in steps),
    )
