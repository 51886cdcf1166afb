"""Knocking on a rate limit without backing off."""

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.findings import Mark
from loopstop_detection.pacing import show
from loopstop_detection.policy import Policy
from loopstop_detection.step import Kind

# The pause that shows patience. Where each try costs a model call, it has to be a real one.
_PAUSE_SECONDS = 0.01
_PAUSE_SECONDS_WITH_A_MODEL = 1.0


class Refusals(Detector):
    """Catches an agent that is told to back off, and comes straight back again and again.

    Spares one that pauses between tries, calls from one reply, code that skips the items that are refused,
    and any refusals with a call that ran between them.
    """

    name = "refusals"
    watches = "branch"
    sees = frozenset({Kind.TOOL, Kind.UNRUN})

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._times = 0
        self._steps: list[Mark] = []
        self._last: tuple[str, tuple[str, str | None], int] | None = None

    def observe(self, judged: Judged) -> Detection | None:
        step, clock_ns = judged.step, judged.in_branch.clock_ns
        if not step.guarded.retry_after:
            self._times, self._last = 0, None
            self._steps.clear()
            return None
        call = (step.tool, step.arguments)
        attempt, before, before_ns = self._last or (judged.attempt, call, clock_ns)
        self._last = (judged.attempt, call, clock_ns)
        asked_again = judged.attempt != attempt
        pause = min(step.guarded.retry_after, _PAUSE_SECONDS_WITH_A_MODEL if asked_again else _PAUSE_SECONDS)
        spins = call == before and step.arguments is not None and not judged.attempt
        if clock_ns - before_ns >= pause * 1e9:
            self._times = 0
        if asked_again or spins or not self._times:
            self._times += 1
            show(self._steps, judged.mark)
        if self._times < judged.rules.detectors.refusals.times:
            return None
        message = (
            f"the rate limit of {listed([step.tool])} refused {self._times} tries in a row, "
            "and the agent did not back off"
        )
        return Detection(message, self._steps)
