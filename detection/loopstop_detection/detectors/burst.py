"""Calls that come fast enough to use up a rate limit that others share."""

from collections import deque

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.findings import Mark
from loopstop_detection.policy import Policy
from loopstop_detection.recent import Recent
from loopstop_detection.step import Kind

_MINUTE_NS = 60 * 10**9
_TOOLS = 64


class Burst(Detector):
    """Catches more calls of one tool within a minute than the policy allows, over all of a session's agents.

    Spares the same number spread over time, or over several tools.
    """

    name = "burst"
    watches = "session"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._calls: Recent[str, deque[tuple[int, Mark]]] = Recent(_TOOLS)

    def observe(self, judged: Judged) -> Detection | None:
        step, limit = judged.step, judged.rules.detectors.burst.calls_per_minute
        if step.kind is not Kind.TOOL:
            return None
        calls = self._calls[step.tool] = self._calls.get(step.tool) or deque()
        calls.append((step.end_ns, judged.mark))
        while abs(step.end_ns - calls[0][0]) >= _MINUTE_NS:
            calls.popleft()
        if len(calls) <= limit:
            return None
        del self._calls[step.tool]
        message = (
            f"{listed([step.tool])} ran {len(calls):,} times within a minute, over the limit of {limit:,}"
        )
        return Detection(message, [calls[0][1], judged.mark])
