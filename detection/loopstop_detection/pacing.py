"""Telling patience from spinning."""

from collections import deque

from loopstop_detection.findings import Mark
from loopstop_detection.rules import Rules
from loopstop_detection.step import Kind, Step

STEPS_SHOWN = 20
_BACKOFF_FACTOR = 1.25
_BACKOFF_STEP_NS = 900_000_000
_UNEVEN_RETRIES = 12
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

    __slots__ = ("_first_ns", "_growths", "_last_ns", "_shortest_ns", "_wait_ns", "counted", "steps", "total")

    def __init__(self, clock_ns: int, first: Mark | None = None) -> None:
        """`first` is the first lap, if it is to count as one."""
        self.steps = deque([first] if first else [], maxlen=STEPS_SHOWN)
        self.counted = self.total = len(self.steps)
        self._first_ns = self._last_ns = clock_ns
        self._wait_ns = self._shortest_ns = self._growths = 0

    def add(self, mark: Mark, clock_ns: int, rules: Rules, put_off: bool = False) -> bool:
        """Returns whether this lap counts. `put_off` says that it failed, or was told to wait."""
        wait_ns = clock_ns - self._last_ns
        backing_off = self._backs_off(wait_ns, put_off)
        return self.count(mark, clock_ns, rules, backing_off or wait_ns >= rules.pacing.seconds * 1e9)

    def count(self, mark: Mark, clock_ns: int, rules: Rules, paced: bool) -> bool:
        """The same, for a lap whose pace the caller has judged."""
        out_of_patience = clock_ns - self._first_ns > rules.pacing.allowance_seconds * 1e9
        counts = out_of_patience or not (paced or rules.polls)
        self.counted += counts
        self.total += 1
        self.steps.append(mark)
        self._last_ns = clock_ns
        return counts

    def _backs_off(self, wait_ns: int, put_off: bool) -> bool:
        before_ns, self._wait_ns = self._wait_ns, wait_ns
        self._shortest_ns = min(self._shortest_ns or wait_ns, wait_ns)
        grew = before_ns > 0 and wait_ns >= min(_BACKOFF_FACTOR * before_ns, before_ns + _BACKOFF_STEP_NS)
        self._growths = self._growths + 1 if grew else 0
        if self._growths >= 2 and wait_ns >= _SHORTEST_BACKOFF_NS:
            return True
        # With jitter or a cap, waits do not grow each time. A slow tool's time varies too, hence the limit.
        longer = wait_ns >= _BACKOFF_FACTOR * self._shortest_ns + _SHORTEST_BACKOFF_NS
        return put_off and longer and self.total <= _UNEVEN_RETRIES
