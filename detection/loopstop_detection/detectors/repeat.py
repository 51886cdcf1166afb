"""The same call to the same result, with nothing new in between."""

from loopstop_detection.detectors.base import Detection, Detector, Laps
from loopstop_detection.policy import Policy
from loopstop_detection.progress import Judged
from loopstop_detection.step import Kind
from loopstop_detection.text import printable


class Repeat(Detector):
    """Catches one call made over and over, alone or in a cycle of other old calls.

    Spares a rerun after something new (edit, then test), paced polling, calls that one response asked for
    together, and calls whose arguments or results were not captured.
    """

    name = "repeat"
    watches = "branch"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        # Bounded by the branch's memory: a signature that it has forgotten is progress, which clears this.
        self._calls: dict[int, tuple[Laps, str, int]] = {}

    def observe(self, judged: Judged) -> Detection | None:
        if judged.progress:
            self._calls.clear()
        step, signature = judged.step, judged.signature
        if step.kind is not Kind.TOOL or signature is None:
            return None
        if signature not in self._calls:
            self._calls[signature] = (Laps(judged), judged.attempt, step.end_ns)
            return None
        laps, attempt, end_ns = self._calls[signature]
        if (attempt and attempt == judged.attempt) or step.start_ns < end_ns:
            return None
        self._calls[signature] = (laps, judged.attempt, step.end_ns)
        tool = self.policy.tools.get(step.tool)
        laps.add(judged, self.policy.pacing, polls=bool(tool and tool.polls))
        if laps.counted < self.policy.detectors.repeat.times:
            return None
        del self._calls[signature]
        message = f"{printable(step.tool, 80)} ran {laps.total} times with the same arguments and result"
        return Detection(message, tuple(laps.steps))
