"""Two instrumentors on one call make two spans. The call still happened once."""

from collections import deque
from dataclasses import dataclass

from loopstop_detection.step import Kind, Step
from loopstop_detection.text import canonical, digest

_CANDIDATES = 32


@dataclass(slots=True)
class Call:
    """What is kept of a step to know its twin by."""

    parent_id: str
    instrumentor: str
    start_ns: int
    tool: str
    outcome: int | None
    has_usage: bool


class Twins:
    def __init__(self) -> None:
        self._recent: deque[Call] = deque(maxlen=_CANDIDATES)

    def earlier_twin(self, step: Step) -> Call | None:
        """The inner span of this same call, which ended first. With none, this step is remembered."""
        if step.stamp:
            return None
        outcome = _outcome(step)
        for call in reversed(self._recent):
            if call.tool != step.tool or call.start_ns < step.start_ns:
                continue
            wraps = call.parent_id == step.span_id
            if wraps or (call.instrumentor != step.instrumentor and outcome and call.outcome == outcome):
                call.parent_id, call.instrumentor = step.parent_id, step.instrumentor
                return call
        has_usage = step.input_tokens is not None
        self._recent.append(
            Call(step.parent_id, step.instrumentor, step.start_ns, step.tool, outcome, has_usage)
        )
        return None


def _outcome(step: Step) -> int | None:
    if step.kind is not Kind.MODEL:
        return digest(step.call_id) if step.call_id else None
    if step.reply is None:
        return None
    # Without the calls' ids, which some instrumentors leave out.
    calls = (f"{call.name}{canonical(call.arguments)}" for call in step.reply.calls)
    return digest(step.reply.text.strip(), *calls)
