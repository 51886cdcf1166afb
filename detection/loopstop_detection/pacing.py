"""Telling patience from spinning."""

import math

from loopstop_detection.clocks import is_leap
from loopstop_detection.findings import Mark
from loopstop_detection.rules import Rules
from loopstop_detection.step import MODEL, TOOL, Step

STEPS_SHOWN = 20
_BACKOFF_FACTOR = 1.25
_BACKOFF_STEP_NS = 900_000_000
_UNEVEN_RETRIES = 12
_SHORTEST_BACKOFF_NS = 400_000_000


def show(steps: list[Mark], mark: Mark) -> None:
    """Add to the steps that a finding would name. An empty deque would take ten times the room."""
    steps.append(mark)
    del steps[:-STEPS_SHOWN]


class WaitingClock:
    """Stands still during model calls, so the difference of two readings is time spent waiting.

    It stands still for a rate limit too, since that wait is not the agent's patience. A tool that polls is
    paced anyway, and its waits have to use up its allowance.
    """

    __slots__ = ("_end_ns", "_refused", "_still_ns", "_still_until_ns")

    def __init__(self) -> None:
        self._end_ns = self._still_ns = self._still_until_ns = 0
        # The tool that was last told to back off, and the readings between which it was to stay away.
        self._refused = ("", 0, 0)

    def after(self, step: Step, rules: Rules) -> int:
        if self._end_ns and is_leap(self._end_ns, step.end_ns):
            # How long it really waited is unknown, so it is given the benefit of one pause.
            self._still_ns += step.start_ns - self._end_ns - math.ceil(rules.pacing.seconds * 1e9)
            self._still_until_ns = step.start_ns
        self._end_ns = step.end_ns
        if step.kind is MODEL:
            self._stand_still(step.start_ns, step.end_ns)
        elif step.kind is TOOL and (self._refused[0] or step.guarded.waited) and not rules.polls:
            self._skip_limit(step)
        now_ns = step.end_ns - self._still_ns
        if step.guarded.retry_after:
            since_ns = self._refused[1] if self._refused[0] == step.tool else now_ns
            self._refused = (step.tool, since_ns, now_ns + int(step.guarded.retry_after * 1e9))
        return now_ns

    def _skip_limit(self, step: Step) -> None:
        tool, since_ns, until_ns = self._refused
        if tool == step.tool:
            self._still_ns += max(0, min(until_ns, step.start_ns - self._still_ns) - since_ns)
        self._refused = ("", 0, 0)
        if step.guarded.waited:
            self._stand_still(step.start_ns, min(step.end_ns, step.start_ns + int(step.guarded.waited * 1e9)))

    def _stand_still(self, start_ns: int, end_ns: int) -> None:
        if end_ns > (until_ns := self._still_until_ns):
            self._still_ns += end_ns - (start_ns if start_ns > until_ns else until_ns)
            self._still_until_ns = end_ns


class Laps:
    """How often one thing was done with no progress in between. Paced laps are free for a while."""

    __slots__ = ("_first_ns", "_growths", "_last_ns", "_shortest_ns", "_wait_ns", "counted", "steps", "total")

    def __init__(self, clock_ns: int, first: Mark | None = None) -> None:
        """`first` is the first lap, if it is to count as one."""
        self.steps = [first] if first else []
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
        show(self.steps, mark)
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
