"""Failing again and again, mostly in ways seen before."""

from loopstop_detection.detectors.base import Detection, Detector, Judged
from loopstop_detection.findings import Mark
from loopstop_detection.pacing import show
from loopstop_detection.policy import Policy
from loopstop_detection.step import Kind


class Retry(Detector):
    """Catches an unbroken run of failures in which a new error now and then keeps other counts from rising.

    Spares failures that are mostly new, as when each is for another target, and those with any success
    between them. Also spares backoff.
    """

    name = "retry"
    watches = "branch"
    names_a_stall = True
    sees = frozenset({Kind.TOOL})

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._failures = self._stale = 0
        self._steps: list[Mark] = []
        self._last_success: Mark | None = None
        self._attempt = ""

    def observe(self, judged: Judged) -> Detection | None:
        step = judged.step
        if not step.failed:
            self._failures = self._stale = 0
            self._steps.clear()
            self._last_success = judged.mark
            return None
        self._failures += not judged.attempt or judged.attempt != self._attempt
        self._stale += judged.in_branch.counted
        self._attempt = judged.attempt
        show(self._steps, judged.mark)
        if self._failures < judged.rules.detectors.retry.failures or 2 * self._stale < self._failures:
            return None
        message = (
            f"{self._failures} tries in a row failed, {self._stale} of them in a way that was seen before"
        )
        return Detection(message, self._steps, last_progress=self._last_success or self._steps[0])
