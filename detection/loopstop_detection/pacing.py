"""Telling patience from spinning."""

from collections import deque

from loopstop_detection.findings import Mark
from loopstop_detection.rules import Rules
from loopstop_detection.step import Kind, Step

STEPS_SHOWN = 20
_BACKOFF_FACTOR = 1.4
_SHORTEST_BACKOFF_NS = 400_000_000


class WaitingClock:
    """Stands still during model calls, so the difference of two readings is time spent waiting."""

    __slots__ = ("_model_end_ns", "_model_ns")

    def __init__(self) -> None:
        self._model_ns = self._model_end_ns = 0

    def after(self, step: Step) -> int:
        if step.kind is Kind.MODEL:
            self._model_ns += max(0, step.end_ns - max(step.start_ns, self._model_end_ns))
            self._model_end_ns = max(self._model_end_ns, step.end_ns)
        return step.end_ns - self._model_ns


class Laps:
    """How often one thing was done with no progress in between. Paced laps are free for a while."""

    __slots__ = ("_first_ns", "_growths", "_last_ns", "_wait_ns", "counted", "steps", "total")

    def __init__(self, clock_ns: int, first: Mark | None = None) -> None:
        """`first` is the first lap, if it is to count as one."""
        self.steps = deque([first] if first else [], maxlen=STEPS_SHOWN)
        self.counted = self.total = len(self.steps)
        self._first_ns = self._last_ns = clock_ns
        self._wait_ns = self._growths = 0

    def add(
        self, mark: Mark, clock_ns: int, rules: Rules, waited_ns: int | None = None, paced: bool = False
    ) -> bool:
        """Returns whether this lap counts. `waited_ns` is by default the time since the lap before."""
        wait_ns = clock_ns - self._last_ns if waited_ns is None else waited_ns
        grew = self._wait_ns > 0 and wait_ns >= _BACKOFF_FACTOR * self._wait_ns
        self._growths = self._growths + 1 if grew else 0
        backing_off = self._growths >= 2 and wait_ns >= _SHORTEST_BACKOFF_NS
        paced = paced or rules.polls or backing_off or wait_ns >= rules.pacing.seconds * 1e9
        counts = not paced or clock_ns - self._first_ns > rules.pacing.allowance_seconds * 1e9
        self.counted += counts
        self.total += 1
        self.steps.append(mark)
        self._last_ns, self._wait_ns = clock_ns, wait_ns
        return counts
