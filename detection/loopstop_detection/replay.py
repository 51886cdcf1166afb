"""Running the engine over history."""

import math
import sys
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from loopstop_detection.findings import Finding
from loopstop_detection.guards import Interventions
from loopstop_detection.identity import SessionIndex
from loopstop_detection.judging import Witness
from loopstop_detection.ordering import ReorderBuffer, position
from loopstop_detection.policy import Policy
from loopstop_detection.report import Report, each_once, verdict
from loopstop_detection.session import Session
from loopstop_detection.step import Step
from loopstop_detection.text import printable

_TURN_CONTENT_ON = (
    "To turn content on, set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY for "
    "OpenTelemetry's instrumentors, or unset OPENINFERENCE_HIDE_* for OpenInference."
)
_HASHED = (
    "Content was hashed, so hints, courtesies and long lists could not be read here. The agent's own "
    "findings are included."
)


def analyze(steps: Iterable[Step], policy: Policy) -> Iterator[Report]:
    """A report on each session among these steps, which may come in any order and more than once."""
    for session_id, own in by_session(steps).items():
        yield report(session_id, own, policy)


def by_session(steps: Iterable[Step]) -> dict[str, list[Step]]:
    ordered = distinct(steps)
    index = SessionIndex(limit=sys.maxsize)
    for step in ordered:
        index.learn(step)
    sessions: dict[str, list[Step]] = {}
    for step in ordered:
        sessions.setdefault(index.session_of(step), []).append(step)
    return sessions


def report(session_id: str, steps: Iterable[Step], policy: Policy, witness: Witness | None = None) -> Report:
    """The report on steps that are known to be one session. There must be at least one."""
    ordered = distinct(steps)
    buffer, session = ReorderBuffer(), Session(policy)
    session.judge.witness = witness
    for step in ordered:
        buffer.add(step, now=0)
    findings = each_once([finding for item in buffer.take(math.inf) for finding in session.observe(item)])
    hashed = any(step.seal and step.seal.hashed for step in ordered)
    if any(step.seal for step in ordered):
        findings = _with_agents_own(findings, ordered, None if hashed else policy)
    usage = session.judge.usage
    dollars = usage.spend.total()
    priced = usage.input_tokens is not None and not usage.spend.unpriced and not usage.estimated_tokens
    return Report(
        session_id=session_id,
        verdict=verdict(findings),
        llm_calls=usage.steps,
        tool_calls=usage.tool_calls,
        handoffs=usage.handoffs,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        findings=findings,
        dollars=round(dollars, 6) if priced else None,
        tension=session.judge.tension,
        runs=session.runs,
        spans=len(ordered),
        services=sorted({step.service for step in ordered if step.service}),
        started_at=datetime.fromtimestamp(min(step.start_ns for step in ordered) / 1e9, UTC),
        ended_at=datetime.fromtimestamp(ordered[-1].end_ns / 1e9, UTC),
        live_findings=each_once([step.finding for step in ordered if step.finding]),
        stops=[step.stop for step in ordered if step.stop],
        interventions=Interventions.among(step.guarded for step in ordered),
        notes=[*([_HASHED] if hashed else []), *_notes(session)],
    )


def _with_agents_own(findings: list[Finding], steps: list[Step], under: Policy | None) -> list[Finding]:
    """Only the agent could read what it sealed. Where the rest is readable, another policy overrules it."""
    own = [step.finding for step in steps if step.finding]
    every = each_once(findings + [one for one in own if under is None or one.policy == under.hash])
    return sorted(every, key=lambda finding: (finding.after_llm_calls, finding.after_tool_calls))


def distinct(steps: Iterable[Step]) -> list[Step]:
    return sorted({(step.trace_id, step.span_id): step for step in steps}.values(), key=position)


def _notes(session: Session) -> Iterator[str]:
    usage = session.judge.usage
    if not usage.steps + usage.tool_calls + usage.handoffs:
        yield "No span here is a model call or a tool call in a dialect that Loopstop reads."
    elif not session.has_content or 0 < usage.tool_calls == session.tool_calls_without_content:
        yield f"Content was not captured, so only budgets and structure were checked. {_TURN_CONTENT_ON}"
    elif session.tool_calls_without_content:
        yield (
            f"{session.tool_calls_without_content} of {usage.tool_calls} tool calls lack arguments or a "
            f"result. For those, only budgets and structure were checked. {_TURN_CONTENT_ON}"
        )
    if usage.estimated_tokens:
        yield (
            f"Some model calls reported no usage, so budgets took them for {usage.estimated_tokens:,} tokens "
            "by their length. For a stream, pass stream_options={'include_usage': True}."
        )
    if session.cut_short:
        yield (
            f"{session.cut_short} model call(s) lost their usage or reply to the sender's limit on "
            "attributes. Set OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=10000."
        )
    if session.gaps:
        yield f"Spans are missing in {session.gaps} place(s). Counting started afresh after each."
    if models := sorted(filter(None, usage.spend.unpriced)):
        yield (
            f"No price is known for {printable(', '.join(models), 200)}, so no dollar budget covers those "
            "calls. Give one under [prices] in the policy."
        )
