"""A context that keeps growing, so that every call costs more than the last."""

from loopstop_detection.detectors.base import Detection, Detector
from loopstop_detection.policy import Policy
from loopstop_detection.progress import Judged


class TokenGrowth(Detector):
    """Catches a long run whose input grows steadily and has added up to a large bill.

    Spares short runs, and large contexts that stay level. Real work grows its context too, which is why
    this only warns by default. A drop (compaction) is left out of the slope and forgives nothing.
    """

    name = "token_growth"
    watches = "branch"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._first_step = ""
        self._calls = self._total = self._last = 0
        self._rises = self._risen = 0
        self._found = False

    def observe(self, judged: Judged) -> Detection | None:
        step = judged.step
        if not step.input_tokens or self._found:
            return None
        if self._calls and step.input_tokens > self._last:
            self._rises += 1
            self._risen += step.input_tokens - self._last
        self._first_step = self._first_step or step.span_id
        self._calls += 1
        self._total += step.input_tokens
        self._last = step.input_tokens

        limits = self.policy.detectors.token_growth
        steady = self._rises >= 0.75 * (self._calls - 1)
        if self._calls < limits.calls or self._total < limits.total_tokens or not steady:
            return None
        slope = self._risen // self._rises
        if slope < limits.tokens_per_call:
            return None
        self._found = True
        return Detection(
            f"input grew by about {slope:,} tokens a call over {self._calls} model calls, "
            f"to {self._last:,} a call and {self._total:,} in all",
            (self._first_step, step.span_id),
        )
