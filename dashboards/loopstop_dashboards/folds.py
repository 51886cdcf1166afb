"""What a row of the timeline opens to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from loopstop_detection.postmortem.laps import Laps, later_laps
from loopstop_detection.postmortem.shapes import StepView, Stretch


@dataclass(frozen=True)
class Fold:
    # The first lap, or else the steps themselves.
    whole: Sequence[StepView]
    laps: list[Laps]
    # Where the next page begins, if there is one: at a lap, or at a step of a fold that has no laps.
    more_from: int | None


def of(stretch: Stretch, steps: Sequence[StepView], start: int = 1, most: int | None = None) -> Fold:
    """`steps` are the whole session's. With `most`, it is one page of that many rows."""
    own = [steps[number - 1] for number in stretch.numbers]
    if not stretch.period:
        end = len(own) if most is None else start - 1 + most
        return Fold(own[start - 1 : end], [], end + 1 if end < len(own) else None)
    laps = list(islice(later_laps(own, stretch.period, max(start, 2)), most))
    has_more = bool(laps) and laps[-1].last * stretch.period < len(own)
    return Fold(own[: stretch.period] if start == 1 else [], laps, laps[-1].last + 1 if has_more else None)
