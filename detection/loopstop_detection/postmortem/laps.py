"""What differed from one lap of a fold to the next."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import groupby
from typing import Literal

from loopstop_detection.postmortem.shapes import StepView

# Text, and whether it is what the lap before did not have.
Piece = tuple[str, bool]

_WORD = re.compile(r"\w+|\s+|.", re.DOTALL)
# Matching is quadratic.
_MOST_MATCHED = 200
_CONTEXT = 60


@dataclass(slots=True)
class Change:
    step: StepView
    part: Literal["given", "gave"]
    pieces: list[Piece]

    @property
    def name(self) -> str:
        if self.step.kind == "model":
            return "prompt" if self.part == "given" else "reply"
        return "arguments" if self.part == "given" else "error" if self.step.failed else "result"


@dataclass(slots=True)
class Laps:
    """A lap with what it changed, or a run of laps that changed nothing."""

    first: int
    last: int
    steps: list[StepView]
    changes: list[Change] = field(default_factory=list)


def later_laps(steps: Sequence[StepView], period: int, first: int = 2) -> Iterator[Laps]:
    """Each lap from `first` on, against the one before it."""
    same: Laps | None = None
    for start in range((first - 1) * period, len(steps), period):
        number, lap = start // period + 1, list(steps[start : start + period])
        pairs = zip(steps[start - period : start], lap, strict=False)
        if changes := [change for before, step in pairs for change in _changes(before, step)]:
            yield from [same] if same else []
            yield Laps(number, number, lap, changes)
            same = None
        elif same:
            same.last = number
            same.steps += lap
        else:
            same = Laps(number, number, lap)
    yield from [same] if same else []


def _changes(before: StepView, step: StepView) -> Iterator[Change]:
    # A prompt that only the first request had is no change.
    if step.given is not None and step.given != before.given:
        yield Change(step, "given", difference(before.given or "", step.given))
    if step.gave is not None and step.gave != before.gave:
        yield Change(step, "gave", difference(before.gave or "", step.gave))


def difference(before: str, after: str) -> list[Piece]:
    """The later text, with its new words marked and long stretches of the same shortened."""
    old, new = _WORD.findall(before), _WORD.findall(after)
    head = _shared(old, new)
    tail = _shared(old[head:][::-1], new[head:][::-1])
    old, middle = old[head : len(old) - tail], new[head : len(new) - tail]
    changed = [("".join(middle), True)]
    if max(len(old), len(middle)) <= _MOST_MATCHED:
        edits = SequenceMatcher(None, old, middle, autojunk=False).get_opcodes()
        changed = [("".join(middle[start:end]), kind != "equal") for kind, _, _, start, end in edits]
    pieces = [("".join(new[:head]), False), *changed, ("".join(new[len(new) - tail :]), False)]
    # An empty piece that is marked shows where something was taken out.
    kept = _joined([(text, is_new) for text, is_new in pieces if text or is_new])
    return [(text if is_new else _shortened(text), is_new) for text, is_new in kept]


def _joined(pieces: list[Piece]) -> Iterator[Piece]:
    """New words with only a space or a hyphen between them are one change."""
    bridged = [
        (text, is_new or (0 < place < len(pieces) - 1 and len(text) == 1 and not text.isalnum()))
        for place, (text, is_new) in enumerate(pieces)
    ]
    for is_new, run in groupby(bridged, key=lambda piece: piece[1]):
        yield "".join(text for text, _ in run), is_new


def _shared(one: list[str], other: list[str]) -> int:
    differing = (index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(one), len(other)))


def _shortened(text: str) -> str:
    return text if len(text) <= 3 * _CONTEXT else f"{text[:_CONTEXT]} … {text[-_CONTEXT:]}"
