"""A streamed model call's span can stay open until the tools that it asked for have run."""

from dataclasses import replace
from typing import TypeVar

from loopstop_detection.step import Step

T = TypeVar("T")

_OTHER_STEPS = 64


def replies_first(items: list[Step | T]) -> list[Step | T]:
    """These steps, which are in order of their ends, with each such model call moved before its tools."""
    kept: list[Step | T] = []
    for step in items:
        place = len(kept)
        if isinstance(step, Step) and step.reply and not step.stamp and kept and _overlap(kept[-1], step):
            asked, end_ns = {call.id for call in step.reply.calls if call.id}, step.end_ns
            for at in reversed(range(max(0, place - len(asked) - _OTHER_STEPS), place)):
                other = kept[at]
                if not isinstance(other, Step) or other.end_ns < step.start_ns:
                    break
                if other.call_id in asked and _ran_during(other, step):
                    place, end_ns = at, min(end_ns, other.start_ns)
            step = replace(step, end_ns=end_ns) if place < len(kept) else step
        kept.insert(place, step)
    return kept


def _overlap(earlier: object, model: Step) -> bool:
    return isinstance(earlier, Step) and earlier.end_ns >= model.start_ns


def _ran_during(tool: Step, model: Step) -> bool:
    related = tool.parent_id in (model.span_id, model.parent_id)
    return related and tool.trace_id == model.trace_id and tool.start_ns > model.start_ns
