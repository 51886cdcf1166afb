"""A step that gains too little. It is off by default."""

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.pacing import Laps
from loopstop_detection.policy import Policy
from loopstop_detection.progress import Novelty
from loopstop_detection.step import Kind

# Other words are a small change of approach, which a repeat is not.
_GAIN = {Novelty.NEW: 1.0, Novelty.REWORDED: 0.25, Novelty.REPEATED: 0.0}


class LowProgress(Detector):
    """Catches attempts whose progress is under the threshold, and reports of it. By default, the first.

    Spares paced polling.
    """

    name = "low_progress"
    watches = "branch"
    sees = Detector.sees | {Kind.PROGRESS}

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        # The reports since the last one that showed progress.
        self._reports: Laps | None = None

    def observe(self, judged: Judged) -> Detection | None:
        if judged.step.kind is Kind.PROGRESS:
            return self._reported(judged, judged.step.guarded.progress or 0)
        under = judged.rules.detectors.low_progress.under
        if not judged.in_branch.counted or (gain := _GAIN[judged.in_branch.novelty]) >= under:
            return None
        if judged.stall.attempts.counted < judged.rules.detectors.low_progress.tries:
            return None
        what = listed([judged.step.tool or "a reply"])
        return Detection(
            f"{what} made progress of {gain:g}, under the least allowed of {under:g}", [judged.mark]
        )

    def _reported(self, judged: Judged, gain: float) -> Detection | None:
        limits, clock_ns = judged.rules.detectors.low_progress, judged.in_branch.clock_ns
        if gain >= limits.under:
            self._reports = Laps(clock_ns)
            return None
        if self._reports is None:
            self._reports = Laps(clock_ns, judged.mark)
        elif not self._reports.add(judged.mark, clock_ns, judged.rules):
            return None
        if self._reports.counted < limits.tries:
            return None
        times = f" over {self._reports.total} reports" if self._reports.total > 1 else ""
        message = (
            f"the agent reported progress of {gain:.3g}{times}, under the least allowed of {limits.under:g}"
        )
        return Detection(message, self._reports.steps)
