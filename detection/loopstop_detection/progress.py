"""Asking of each step whether it brought anything new."""

from dataclasses import dataclass

from loopstop_detection.recent import Recent
from loopstop_detection.step import Kind, Step
from loopstop_detection.text import digest

_SIGNATURES = 1024


@dataclass(slots=True)
class Judged:
    """A step, as a detector sees it."""

    step: Step
    run: str
    # The model step that asked for this call. Calls with one attempt were decided on together.
    attempt: str
    # What makes this step the same as another. None where content is missing or there is none.
    signature: int | None
    progress: bool
    # A clock that stands still during model calls: the difference of two readings is time spent waiting.
    waiting_clock_ns: int


def signature(step: Step) -> int | None:
    if step.kind is Kind.MODEL:
        return digest("said", step.reply.text) if step.reply and step.reply.text.strip() else None
    if step.arguments is None:
        return None
    if step.kind is Kind.TOOL:
        return None if step.result is None else digest("tool", step.tool, step.arguments, step.result)
    return digest(step.kind, step.actor, step.target, step.arguments)


class Progress:
    """The memory of one branch, or of a whole session."""

    def __init__(self, *, narration_counts: bool) -> None:
        # Words around a tool call are no progress. Between agents, they may be the work itself.
        self._narration_counts = narration_counts
        self._seen: Recent[int, None] = Recent(_SIGNATURES)
        self._model_ns = 0
        self._model_end_ns = 0
        self._reply_unknown = False

    def judge(self, step: Step, run: str, attempt: str, signed: int | None) -> Judged:
        if step.kind is Kind.MODEL:
            self._model_ns += max(0, step.end_ns - max(step.start_ns, self._model_end_ns))
            self._model_end_ns = max(self._model_end_ns, step.end_ns)
            self._reply_unknown = step.reply is None
            narration = bool(step.reply and step.reply.calls) and not self._narration_counts
            progress = signed is not None and not narration and self._is_new(signed)
        else:
            # A bare hand-off carries its message in the reply before it.
            unheard = step.kind is Kind.HANDOFF and step.arguments == "{}" and self._reply_unknown
            progress = signed is None or unheard or self._is_new(signed)
        return Judged(step, run, attempt, signed, progress, step.end_ns - self._model_ns)

    def _is_new(self, signed: int) -> bool:
        new = signed not in self._seen
        self._seen[signed] = None
        return new
