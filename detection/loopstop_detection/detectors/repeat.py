"""The same call to the same result, with nothing new in between."""

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.progress import Novelty
from loopstop_detection.step import Kind


class Repeat(Detector):
    """Catches one call made over and over, retries of one error, and one reply given again and again.

    Spares a rerun after something new (edit, then test), paced polling and backoff, calls that one response
    asked for together, and calls whose arguments or results were not captured.
    """

    name = "repeat"
    watches = "branch"
    names_a_stall = True
    only_stale = True

    def observe(self, judged: Judged) -> Detection | None:
        step, standing = judged.step, judged.in_branch
        if standing.novelty is not Novelty.REPEATED:
            return None
        laps = (
            judged.stall.laps.get(standing.signature or 0)
            if step.kind is Kind.MODEL
            else judged.stall.running
        )
        if laps is None or laps.counted < judged.rules.detectors.repeat.times:
            return None
        if step.kind is Kind.MODEL:
            return Detection(f"the model gave the same reply {laps.total} times", laps.steps)
        verb, outcome = ("failed", "error") if step.failed else ("ran", "result")
        message = f"{listed([step.tool])} {verb} {laps.total} times with the same arguments and {outcome}"
        return Detection(message, laps.steps)
