"""A stop on tension. It is off by default."""

from loopstop_detection.detectors.base import Detection, Detector, Judged
from loopstop_detection.step import Kind


class Tension(Detector):
    """Catches a run whose stale steps, errors and budget used add up. Spares one that has just answered."""

    name = "tension"
    watches = "branch"

    def observe(self, judged: Judged) -> Detection | None:
        over = judged.rules.detectors.tension.over
        answered = judged.step.kind is Kind.MODEL and not judged.in_branch.counted
        if judged.tension <= over or answered:
            return None
        message = f"tension reached {judged.tension:g}, over the limit of {over:g}"
        return Detection(message, judged.stall.attempts.steps or [judged.mark])
