"""A single step that gains too little. It is off by default."""

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.progress import Novelty

# Other words are a small change of approach, which a repeat is not.
_GAIN = {Novelty.NEW: 1.0, Novelty.REWORDED: 0.25, Novelty.REPEATED: 0.0}


class LowProgress(Detector):
    """Catches the first attempt whose progress is under the threshold. Spares paced polling."""

    name = "low_progress"
    watches = "branch"

    def observe(self, judged: Judged) -> Detection | None:
        under = judged.rules.detectors.low_progress.under
        if not judged.in_branch.counted or (gain := _GAIN[judged.in_branch.novelty]) >= under:
            return None
        what = listed([judged.step.tool or "a reply"])
        return Detection(
            f"{what} made progress of {gain:g}, under the least allowed of {under:g}", [judged.mark]
        )
