"""What a detector is."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import ClassVar, Literal

from loopstop_detection.policy import Pacing, Policy
from loopstop_detection.progress import Judged

_STEPS_SHOWN = 20


@dataclass(slots=True)
class Detection:
    message: str
    steps: tuple[str, ...]
    other_runs: tuple[str, ...] = ()


class Detector(ABC):
    """Watches one branch of a run, or one session. It is replaced by a fresh one after a gap."""

    # Also the name of its section under `[detectors]` in the policy.
    name: ClassVar[str]
    watches: ClassVar[Literal["branch", "session"]]

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @abstractmethod
    def observe(self, judged: Judged) -> Detection | None: ...


class Laps:
    """How often one thing was done with no progress in between. Paced laps are free for a while."""

    __slots__ = ("_first_clock_ns", "_last_clock_ns", "counted", "steps", "total")

    def __init__(self, judged: Judged) -> None:
        self.counted = self.total = 1
        self.steps = deque([judged.step.span_id], maxlen=_STEPS_SHOWN)
        self._first_clock_ns = self._last_clock_ns = judged.waiting_clock_ns

    def add(self, judged: Judged, pacing: Pacing, polls: bool = False) -> None:
        clock_ns = judged.waiting_clock_ns
        paced = polls or clock_ns - self._last_clock_ns >= pacing.seconds * 1e9
        if not paced or clock_ns - self._first_clock_ns > pacing.allowance_seconds * 1e9:
            self.counted += 1
        self.total += 1
        self.steps.append(judged.step.span_id)
        self._last_clock_ns = clock_ns
