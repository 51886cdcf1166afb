"""Any call that was made a short while ago. It is off by default, and docs/policy.md says why."""

from collections import deque

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.findings import Mark
from loopstop_detection.policy import Policy
from loopstop_detection.step import Kind
from loopstop_detection.text import digest


class RecentCall(Detector):
    """Catches the same tool, arguments and reported state among the last few calls, whatever the result.

    Spares only tools that poll, and calls that one reply asked for together. It stops edit-and-test.
    """

    name = "recent_call"
    watches = "branch"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._calls: deque[tuple[int | None, str, Mark]] = deque()

    def observe(self, judged: Judged) -> Detection | None:
        step, window = judged.step, judged.rules.detectors.recent_call.window
        if step.kind is not Kind.TOOL:
            return None
        while len(self._calls) > window:
            self._calls.popleft()
        known = step.arguments is not None and not judged.rules.polls
        call = digest(step.tool, step.arguments or "", step.state) if known else None
        same = [
            m
            for c, attempt, m in self._calls
            if known and c == call and not (attempt == judged.attempt != "")
        ]
        self._calls.append((call, judged.attempt, judged.mark))
        if not same:
            return None
        message = f"{listed([step.tool])} ran with the same arguments as one of the last {window} calls"
        return Detection(message, [*same[-1:], judged.mark])
