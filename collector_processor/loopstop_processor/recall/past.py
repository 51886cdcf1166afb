"""A session's past: its stored spans, replayed with no effect on anything but a new engine."""

import math
from dataclasses import dataclass, field

from loopstop_detection.ordering import GAP_WAIT, ReorderBuffer
from loopstop_detection.policy import Policy
from loopstop_detection.replay import distinct
from loopstop_detection.session import Session
from loopstop_detection.step import CALLS, Step
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store.reader import StoredSpan
from loopstop_processor.store.rows import now_ms
from loopstop_processor.store.steps import steps_in

# A span is acknowledged when it is stored, and may then wait this long to be judged.
_UNJUDGED_MS = (GAP_WAIT + 1) * 1000
# After a longer absence, a verdict on those spans would come too late to be of use.
_ABSENCE_MS = 300_000
_LONGEST_TAIL = 200
# About as long as an OpenTelemetry exporter retries before it drops a batch.
_HOLE_NS = 10 * 10**9


def key_of(step: Step) -> int:
    return hash((step.trace_id, step.span_id))


@dataclass(slots=True)
class Past:
    session: str
    # Whether a span gave the session this id, or it is only that of a trace.
    is_named: bool
    engine: Session
    buffer: ReorderBuffer = field(default_factory=ReorderBuffer)
    # The last steps, which may never have been judged. They wait again, for others that were on their way.
    tail: list[Step] = field(default_factory=list)
    # Of every span that was read.
    keys: set[int] = field(default_factory=set)
    # The findings that have been acted on.
    on_record: set[str] = field(default_factory=set)
    # A sender with no sequence numbers has lost spans, for all we know, if its next call starts after this.
    unbroken_until_ns: float = math.inf


def replayed(session: str, stored: list[StoredSpan], on_record: set[str], policy: Policy) -> Past:
    """`stored` are the spans of one token, and may be none."""
    steps = distinct(steps_in(stored))
    past = Past(session, any(step.session for step in steps), Session(policy), on_record=on_record)
    if not steps:
        return past
    for step in steps:
        step.token = stored[0].token
    past.keys = set(map(key_of, steps))
    past.unbroken_until_ns = _unbroken_until(steps)
    judged = _surely_judged(steps, stored)
    past.tail = steps[judged:]
    for step in steps[:judged]:
        past.buffer.add(step, now=0)
    for item in past.buffer.take(math.inf):
        right_of_way.give_way()
        past.engine.observe(item)
    return past


def _surely_judged(steps: list[Step], stored: list[StoredSpan]) -> int:
    last_ms = max(span.received_ms for span in stored)
    if now_ms() - last_ms > _ABSENCE_MS:
        return len(steps)
    recent = {(span.trace_id, span.span_id) for span in stored if last_ms - span.received_ms < _UNJUDGED_MS}
    places = range(max(0, len(steps) - _LONGEST_TAIL), len(steps))
    return next((at for at in places if (steps[at].trace_id, steps[at].span_id) in recent), len(steps))


def _unbroken_until(steps: list[Step]) -> float:
    calls = sorted((step.start_ns, step.end_ns) for step in steps if step.kind in CALLS)
    if not calls:
        return math.inf
    busy_until, longest_pause = calls[0][0], 0
    for start_ns, end_ns in calls:
        longest_pause = max(longest_pause, start_ns - busy_until)
        busy_until = max(busy_until, end_ns)
    return busy_until + max(_HOLE_NS, 2 * longest_pause)
