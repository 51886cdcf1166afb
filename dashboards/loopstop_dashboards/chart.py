"""Tokens and cost per step, laid out in percent so that the chart fits any width."""

from dataclasses import dataclass
from typing import Literal

from loopstop_detection.postmortem.shapes import Bar, Outline
from loopstop_detection.postmortem.wording import count, money

# So that a session of three steps does not have three slabs.
_FEWEST_PLACES = 12


@dataclass(frozen=True)
class Column:
    x: float
    width: float
    height: float
    wasted_height: float
    title: str


@dataclass(frozen=True)
class Series:
    name: str
    highest: str
    columns: list[Column]


@dataclass(frozen=True)
class Marker:
    x: float
    kind: Literal["onset", "found", "stop"]
    label: str


@dataclass(frozen=True)
class Chart:
    series: list[Series]
    markers: list[Marker]
    steps_a_bar: int
    # Where the last step ends.
    end: float


def of(outline: Outline) -> Chart | None:
    """None if no step reported tokens."""
    bars = outline.bars
    if not any(bar.tokens for bar in bars):
        return None
    size = bars[0].last - bars[0].first + 1
    step_width = 100 / max(len(bars), _FEWEST_PLACES) / size

    def series(name: str, amounts: list[tuple[float, float]], highest: str) -> Series:
        top = max(amount for amount, _ in amounts)
        columns = [
            Column(
                round((bar.first - 1 + 0.1 * size) * step_width, 3),
                round(0.8 * size * step_width, 3),
                round(100 * amount / top, 2),
                round(100 * wasted / top, 2),
                _title(bar),
            )
            for bar, (amount, wasted) in zip(bars, amounts, strict=True)
            if amount
        ]
        return Series(name, highest, columns)

    tokens = [(float(bar.tokens), float(bar.wasted_tokens)) for bar in bars]
    every = [series("Tokens", tokens, f"{max(bar.tokens for bar in bars):,}")]
    if dearest := max(bar.dollars for bar in bars):
        every.append(series("Cost", [(bar.dollars, bar.wasted_dollars) for bar in bars], money(dearest)))
    return Chart(every, _markers(outline, step_width), size, round(bars[-1].last * step_width, 3))


def _markers(outline: Outline, step_width: float) -> list[Marker]:
    markers, loop = [], outline.loops[0] if outline.loops else None
    if loop and loop.waste:
        markers.append(
            Marker(round((loop.onset - 1) * step_width, 3), "onset", f"Onset, step {loop.onset:,}")
        )
    stop = loop.stopped_at if loop else None
    if stop is None and loop:
        markers.append(
            Marker(round(loop.found_at * step_width, 3), "found", f"Found, step {loop.found_at:,}")
        )
    if stop is None and outline.halts:
        stop = outline.halts[0].after_step
    if stop is not None:
        markers.append(Marker(round(stop * step_width, 3), "stop", f"Stopped, step {stop:,}"))
    return markers


def _title(bar: Bar) -> str:
    steps = f"Step {bar.first:,}" if bar.first == bar.last else f"Steps {bar.first:,} to {bar.last:,}"
    return f"{steps}: {count(bar.tokens, 'token')}{f', {money(bar.dollars)}' if bar.dollars else ''}"
