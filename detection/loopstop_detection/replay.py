"""Running the engine over history."""

import math
import sys
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from loopstop_detection.identity import SessionIndex
from loopstop_detection.ordering import ReorderBuffer, position
from loopstop_detection.policy import Policy
from loopstop_detection.report import Report, each_once, verdict
from loopstop_detection.session import Counts, Session
from loopstop_detection.step import Step


def analyze(steps: Iterable[Step], policy: Policy) -> Iterator[Report]:
    """A report on each session among these steps, which may come in any order and more than once."""
    ordered = _distinct(steps)
    index = SessionIndex(limit=sys.maxsize)
    for step in ordered:
        index.learn(step)
    sessions: dict[str, list[Step]] = {}
    for step in ordered:
        sessions.setdefault(index.session_of(step), []).append(step)
    for session_id, own in sessions.items():
        yield report(session_id, own, policy)


def report(session_id: str, steps: Iterable[Step], policy: Policy) -> Report:
    """The report on steps that are known to be one session. There must be at least one."""
    ordered = _distinct(steps)
    buffer, session = ReorderBuffer(), Session(policy)
    for step in ordered:
        buffer.add(step, now=0)
    findings = each_once([finding for item in buffer.take(math.inf) for finding in session.observe(item)])
    counts = session.counts
    return Report(
        session_id=session_id,
        verdict=verdict(findings),
        llm_calls=counts.llm_calls,
        tool_calls=counts.tool_calls,
        handoffs=counts.handoffs,
        input_tokens=counts.input_tokens,
        output_tokens=counts.output_tokens,
        findings=findings,
        runs=counts.runs,
        spans=len(ordered),
        services=sorted({step.service for step in ordered if step.service}),
        started_at=datetime.fromtimestamp(min(step.start_ns for step in ordered) / 1e9, UTC),
        ended_at=datetime.fromtimestamp(ordered[-1].end_ns / 1e9, UTC),
        live_findings=each_once([step.finding for step in ordered if step.finding]),
        stops=[step.stop for step in ordered if step.stop],
        notes=list(_notes(counts)),
    )


def _distinct(steps: Iterable[Step]) -> list[Step]:
    return sorted({(step.trace_id, step.span_id): step for step in steps}.values(), key=position)


def _notes(counts: Counts) -> Iterator[str]:
    if not counts.llm_calls + counts.tool_calls + counts.handoffs:
        yield "No span here is a model call or a tool call in a dialect that Loopstop reads."
    if counts.tool_calls_without_content:
        yield (
            f"{counts.tool_calls_without_content} of {counts.tool_calls} tool calls lack arguments or a "
            "result, and were not checked for repeats. For OpenTelemetry's own instrumentors, set "
            "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY."
        )
    if counts.gaps:
        yield f"Spans are missing in {counts.gaps} place(s). Counting started afresh after each."
