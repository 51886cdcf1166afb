"""What Loopstop's own guards put on spans."""

from loopstop_detection.guards import UNGUARDED, read_guarded
from loopstop_detection.span import Span
from loopstop_detection.step import Kind, Step


def fill(span: Span, step: Step) -> None:
    step.guarded = guarded = read_guarded(span.attributes)
    if guarded is UNGUARDED:
        return
    if step.tool and (guarded.retry_after or guarded.proposed):
        step.kind = Kind.UNRUN
    elif step.kind is Kind.OTHER and guarded.progress is not None:
        step.kind = Kind.PROGRESS
