"""Agents that pass the same work round and round."""

from collections import deque

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.pacing import Laps
from loopstop_detection.policy import Policy
from loopstop_detection.progress import NEW
from loopstop_detection.recent import keep
from loopstop_detection.step import DELEGATION, HANDOFF

_RUNS = 32
_MESSAGES = 256


class Delegation(Detector):
    """Catches a cycle of hand-offs of any length, across processes, and an agent that starts itself.

    Spares agents that alternate while any of them says or finds something new, one agent that gives out
    work which never comes back, and agents that ask each other at a patient pace.
    """

    name = "delegation"
    watches = "team"
    names_a_stall = True

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        # Messages that were new in an unbroken run of hand-offs: a cycle's first lap.
        self._first_lap: dict[int, Laps] = {}
        self._messages: dict[int, Laps] = {}
        self._legs: dict[tuple[str, str], Laps] = {}
        # From giver to taker, for the legs that have been gone often enough.
        self._worn: dict[str, dict[str, Laps]] = {}
        self._runs: dict[str, None] = {}

    def observe(self, judged: Judged) -> Detection | None:
        step, standing = judged.step, judged.in_team
        signature = standing.signature if step.kind in (HANDOFF, DELEGATION) else None
        if standing.novelty is NEW:
            for since_progress in (self._messages, self._legs, self._worn, self._runs) if self._runs else ():
                since_progress.clear()
            if signature is None:
                self._first_lap.clear()
            else:
                keep(self._first_lap, signature, Laps(standing.clock_ns, judged.mark), _MESSAGES)
            return None
        if signature is None:
            return None
        keep(self._runs, judged.run, None, _RUNS)
        if signature not in self._messages:
            self._messages[signature] = self._first_lap.pop(signature, Laps(standing.clock_ns))
        same, leg = (
            self._messages[signature],
            self._legs.setdefault((step.actor, step.target), Laps(standing.clock_ns)),
        )
        for laps in (same, leg):
            laps.add(judged.mark, standing.clock_ns, judged.rules)
        limits = judged.rules.detectors.delegation
        # Stock messages in a changing order are weaker evidence than one message, and take twice as long.
        if same.counted < limits.laps and leg.counted < 2 * limits.laps:
            return None
        self._worn.setdefault(step.actor, {})[step.target] = same if same.counted >= limits.laps else leg
        agents = self._path(step.target, step.actor)
        legs = [
            self._worn[giver][taker] for giver, taker in zip(agents, agents[1:] + agents[:1], strict=True)
        ]
        if sum(leg.counted for leg in legs) < limits.handoffs:
            return None
        message = _describe(agents, min(leg.total for leg in legs))
        return Detection(message, [mark for leg in legs for mark in leg.steps], other_runs=tuple(self._runs))

    def _path(self, start: str, goal: str) -> list[str]:
        """The shortest way along worn hand-offs from one agent to another, both included."""
        paths, reached = deque([[start]]), {start}
        while paths:
            path = paths.popleft()
            if path[-1] == goal:
                return path
            for taker in sorted(self._worn.get(path[-1], {}).keys() - reached):
                reached.add(taker)
                paths.append([*path, taker])
        return []


def _describe(agents: list[str], laps: int) -> str:
    if len(agents) == 1:
        return f"{listed(agents)} handed the same task to itself {laps} times with nothing new"
    way = "back and forth" if len(agents) == 2 else "round"
    return f"{listed(sorted(agents))} passed the same work {way} {laps} times with nothing new"
