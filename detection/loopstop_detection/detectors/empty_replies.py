"""A model that answers with nothing."""

from loopstop_detection.detectors.base import Detection, Detector, Judged
from loopstop_detection.pacing import Laps
from loopstop_detection.policy import Policy


class EmptyReplies(Detector):
    """Catches replies with no text and no call, one after another.

    Spares failed requests, replies that were not captured, and retries at a patient pace.
    """

    name = "empty_replies"
    watches = "branch"
    names_a_stall = True

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._laps: Laps | None = None

    def observe(self, judged: Judged) -> Detection | None:
        step = judged.step
        if step.reply is None or step.says != "" or step.reply.calls or step.error:
            self._laps = None
            return None
        if self._laps is None:
            self._laps = Laps(judged.in_branch.clock_ns, judged.mark)
        else:
            self._laps.add(judged.mark, judged.in_branch.clock_ns, judged.rules)
        if self._laps.counted < judged.rules.detectors.empty_replies.times:
            return None
        return Detection(f"the model gave {self._laps.total} empty replies in a row", self._laps.steps)
