"""A context that keeps growing, so that every call costs more than the last."""

from loopstop_detection.detectors.base import Detection, Detector, Judged
from loopstop_detection.findings import Mark
from loopstop_detection.policy import Policy
from loopstop_detection.step import Kind


class TokenGrowth(Detector):
    """Catches a long run whose input grows steadily and has added up to a large bill.

    Spares short runs, and large contexts that stay level. Real work grows its context too, which is why
    this only warns by default. A drop (compaction) is left out of the slope and forgives nothing.
    """

    name = "token_growth"
    watches = "branch"
    sees = frozenset({Kind.MODEL})

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._first_step: Mark | None = None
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
        self._first_step = self._first_step or judged.mark
        self._calls += 1
        self._total += step.input_tokens
        self._last = step.input_tokens

        limits = judged.rules.detectors.token_growth
        steady = self._rises >= 0.75 * (self._calls - 1)
        if self._calls < limits.calls or self._total < limits.total_tokens or not steady:
            return None
        slope = self._risen // self._rises
        if slope < limits.tokens_per_call:
            return None
        self._found = True
        spend = judged.run_usage.spend
        dollars = spend.total()
        ahead = self._calls * self._last + slope * self._calls * (self._calls + 1) // 2
        so_far = f" (${dollars:,.2f})" if dollars and not spend.unpriced else ""
        cost_ahead = f" (about ${dollars * ahead / self._total:,.2f})" if so_far else ""
        return Detection(
            f"input grew by about {slope:,} tokens a call over {self._calls} model calls, to {self._total:,} "
            f"in all{so_far}; at that rate, as many calls again would take {ahead:,} more{cost_ahead}",
            (self._first_step, judged.mark),
        )
