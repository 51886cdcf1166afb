"""Agents that pass the same work round and round."""

from collections import deque

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.pacing import Laps
from loopstop_detection.policy import Policy
from loopstop_detection.progress import Novelty
from loopstop_detection.recent import Recent
from loopstop_detection.step import Kind

_RUNS = 32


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
        self._messages: dict[int, Laps] = {}
        # From giver to taker, for the messages that have gone that way often enough.
        self._worn: dict[str, dict[str, Laps]] = {}
        self._runs: Recent[str, None] = Recent(_RUNS)

    def observe(self, judged: Judged) -> Detection | None:
        standing = judged.in_team
        if standing.novelty is Novelty.NEW:
            self._messages.clear()
            self._worn.clear()
            self._runs.clear()
        step, limits = judged.step, judged.rules.detectors.delegation
        if step.kind not in (Kind.HANDOFF, Kind.DELEGATION) or standing.signature is None:
            return None
        self._runs[judged.run] = None
        if (laps := self._messages.get(standing.signature)) is None:
            self._messages[standing.signature] = Laps(standing.clock_ns, judged.mark)
            return None
        laps.add(judged.mark, standing.clock_ns, judged.rules)
        if laps.counted < limits.laps:
            return None
        self._worn.setdefault(step.actor, {})[step.target] = laps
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
