"""Turning a span into a step. A dialect fills in the step and returns True if the span is one of its own."""

from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from loopstop_detection import stamps
from loopstop_detection.clocks import LEAP_NS
from loopstop_detection.dialects import (
    agents_sdk,
    early_genai,
    events,
    genai,
    guards,
    langchain,
    openinference,
    openllmetry,
    vercel,
)
from loopstop_detection.dialects.attributes import count, name
from loopstop_detection.findings import Finding, Stop
from loopstop_detection.seals import read_seal
from loopstop_detection.span import Span
from loopstop_detection.step import Kind, Step
from loopstop_detection.text import digest

Dialect = Callable[[Span, Step], bool]

# The first that knows a span reads it.
DIALECTS: tuple[Dialect, ...] = (
    agents_sdk.read,
    genai.read,
    vercel.read,
    openinference.read,
    openllmetry.read,
    early_genai.read,
)
# Senders mix conventions, so each of these then adds what it can find.
FILLERS: tuple[Callable[[Span, Step], None], ...] = (
    openinference.fill,
    early_genai.fill,
    events.fill,
    genai.fill,
    agents_sdk.fill,
)

# Names are kept with live sessions, and a session's is stored with each span of its trace.
LONGEST_NAME = 2000
_MAX_SEQUENCE, _MAX_DEPTH = 2**40, 10_000
_SESSION_KEYS = (
    stamps.SESSION,
    "session.id",
    "traceloop.association.properties.session_id",
    "traceloop.association.properties.thread_id",
    "ai.telemetry.metadata.sessionId",
)


def read_step(span: Span) -> Step:
    attributes, resource = span.attributes, span.resource
    start_ns, end_ns = span.start_ns or span.end_ns, span.end_ns or span.start_ns
    step = Step(span.trace_id, span.span_id, span.parent_id, min(start_ns, end_ns), end_ns)
    step.error, step.instrumentor = span.error, span.scope
    step.service = name(resource, "service.name")
    step.version = name(resource, "service.version")
    step.process = name(resource, "service.instance.id", "process.pid", "host.name")
    # Identity is read from every span: often only a root or an HTTP span carries it.
    step.session = name(attributes, *_SESSION_KEYS)
    step.user = name(attributes, stamps.USER, "enduser.id", "ai.telemetry.metadata.userId")
    step.agent = name(attributes, stamps.AGENT, "agent.name")
    step.state = name(attributes, stamps.STATE)
    if stamps.STREAM in attributes:
        _read_stamps(span, step)
    try:
        if step.stamp:
            _read_own(span, step)
        else:
            _read_foreign(span, step)
        if step.tool:
            langchain.unwrap(step)
    except RecursionError:
        # Content that is nested too deeply to read is left unknown.
        pass
    if step.end_ns - step.start_ns > LEAP_NS and step.kind not in (Kind.AGENT, Kind.OTHER):
        step.start_ns = step.end_ns
    if len(step.session) + len(step.user) + len(step.agent) + len(step.service) > LONGEST_NAME:
        step.session, step.user, step.agent, step.service = map(
            _shortened, (step.session, step.user, step.agent, step.service)
        )
    return step


def _shortened(long_name: str) -> str:
    if len(long_name) <= LONGEST_NAME:
        return long_name
    return f"{long_name[: LONGEST_NAME - 17]}…{digest(long_name):016x}"


def _read_own(span: Span, step: Step) -> None:
    # Loopstop's library has judged its spans as these read them, and the server must agree with it.
    if not genai.read(span, step):
        openinference.read(span, step)
    guards.fill(span, step)


def _read_foreign(span: Span, step: Step) -> None:
    # Pydantic AI gives each sub-agent a conversation of its own.
    step.session = name(span.attributes, "pydantic_ai.root_conversation_id") or step.session
    # Logfire sends a copy of each span as it starts.
    if span.attributes.get("logfire.span_type") == "pending_span":
        return
    for read in DIALECTS:
        if read(span, step):
            for fill in FILLERS:
                fill(span, step)
            return


def _read_stamps(span: Span, step: Step) -> None:
    attributes = span.attributes
    run, sequence = name(attributes, stamps.RUN), count(attributes, stamps.SEQUENCE, most=_MAX_SEQUENCE)
    if not run or not sequence:
        return
    path = attributes.get(stamps.AGENT_PATH)
    step.stamp = stamps.Stamp(
        run=run,
        branch=name(attributes, stamps.BRANCH),
        agent_path=tuple(map(str, path)) if isinstance(path, (list, tuple)) else (),
        stream=name(attributes, stamps.STREAM),
        sequence=sequence,
        depth=count(attributes, stamps.DEPTH, most=_MAX_DEPTH) or 0,
        observing=span.resource.get(stamps.MODE) == "observe",
        again=attributes.get(stamps.AGAIN) is True,
    )
    step.seal = read_seal(attributes)
    if stamps.FINDING not in attributes and stamps.STOP not in attributes:
        return
    # A record that cannot be read is still a span, and still holds its place in the sequence.
    with suppress(ValidationError):
        if finding := name(attributes, stamps.FINDING):
            step.finding = Finding.model_validate_json(finding)
        if stop := name(attributes, stamps.STOP):
            step.stop = Stop.model_validate_json(stop)
