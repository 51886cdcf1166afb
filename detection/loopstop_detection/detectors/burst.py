"""Calls that come fast enough to use up a rate limit that others share."""

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.findings import Mark
from loopstop_detection.policy import Policy
from loopstop_detection.recent import keep
from loopstop_detection.step import Kind

_MINUTE_NS = 60 * 10**9
_TOOLS = 64


class Burst(Detector):
    """Catches more calls of one tool within a minute than the policy allows, over all of a session's agents.

    Spares the same number spread over time, or over several tools.
    """

    name = "burst"
    watches = "session"
    sees = frozenset({Kind.TOOL})

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._calls: dict[str, list[tuple[int, Mark]]] = {}

    def observe(self, judged: Judged) -> Detection | None:
        step, limit = judged.step, judged.rules.detectors.burst.calls_per_minute
        calls = self._calls.get(step.tool, [])
        keep(self._calls, step.tool, calls, _TOOLS)
        calls.append((step.end_ns, judged.mark))
        while abs(step.end_ns - calls[0][0]) >= _MINUTE_NS:
            del calls[0]
        if len(calls) <= limit:
            return None
        del self._calls[step.tool]
        message = (
            f"{listed([step.tool])} ran {len(calls):,} times within a minute, over the limit of {limit:,}"
        )
        return Detection(message, [calls[0][1], judged.mark])
