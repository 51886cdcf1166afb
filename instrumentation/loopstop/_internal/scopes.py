"""Opening a `session()` block, and carrying one to another process in W3C headers."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace

import orjson
from opentelemetry import baggage, context, trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from loopstop._internal import tracing
from loopstop._internal.belonging import leave_lapsed_loan, use_loan
from loopstop._internal.conversations import Block, Scope, current_scope
from loopstop._internal.runtime import Runtime
from loopstop_detection import stamps
from loopstop_detection.dialects.attributes import count
from loopstop_detection.text import encodable, parse_json

# A delegation cycle would grow the path, and the header, without end.
_LONGEST_PATH = 16
_PROPAGATOR = CompositePropagator([TraceContextTextMapPropagator(), W3CBaggagePropagator()])


def open_block(
    runtime: Runtime,
    session_id: str,
    user: str,
    agent: str,
    headers: Mapping[str, str] | None,
    owner: object = None,
) -> tuple[Scope, Callable[[BaseException | None], None]]:
    """The block's scope, and what to call when the block ends. `owner` is a framework's agent."""
    leave_lapsed_loan()
    outer = (_from_headers(headers) if headers else None) or _around(runtime, owner is not None)
    use_loan()
    if outer and session_id not in ("", outer.session_id):
        outer = None
    if outer is None:
        outer = Scope(encodable(session_id) or secrets.token_hex(16), "", (), "", tracing.host_span())
    if outer.is_team:
        outer = replace(outer, agent_path=outer.agent_path[:-1], depth=outer.depth - 1)
    agent = encodable(agent or runtime.settings.service)
    block = Block(owner)
    path = (*outer.agent_path, agent)[-_LONGEST_PATH:]
    scope = Scope(
        outer.session_id, encodable(user) or outer.user, path, outer.run, None, block, outer.depth + 1
    )

    def ended(span: ReadableSpan) -> None:
        with runtime.lock:
            conversation = (
                scope.conversations[-1] if scope.conversations else runtime.conversations.begin(scope)
            )
            runtime.journal.add(conversation, conversation.run, span)

    span = tracing.tracer().start_span(
        f"invoke_agent {agent}",
        tracing.span_context(outer.parent, ended),
        attributes={"gen_ai.operation.name": "invoke_agent"},
    )
    scope.parent = span.get_span_context()

    def close(error: BaseException | None) -> None:
        block.open, block.owner = False, None
        if error is not None:
            tracing.mark_failed(span, type(error).__qualname__)
        span.end()

    return scope, close


def to_headers(runtime: Runtime) -> dict[str, str]:
    with runtime.lock:
        conversation = runtime.conversations.here()
    if conversation is None:
        return {}
    carried = context.Context()
    if parent := conversation.reply_span or (conversation.scope.parent if conversation.scope else None):
        carried = trace.set_span_in_context(trace.NonRecordingSpan(parent), carried)
    for key, value in {
        stamps.SESSION: conversation.session.id,
        stamps.RUN: conversation.run,
        stamps.USER: conversation.user,
        stamps.DEPTH: str(conversation.depth),
        stamps.AGENT_PATH: orjson.dumps(conversation.agent_path).decode(),
    }.items():
        carried = baggage.set_baggage(key, value, carried) if value else carried
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, carried)
    return headers


def _from_headers(headers: Mapping[str, str]) -> Scope | None:
    carried = _PROPAGATOR.extract({key.lower(): value for key, value in headers.items()}, context.Context())
    values = {key: encodable(str(value)) for key, value in baggage.get_all(carried).items()}
    if not values.get(stamps.SESSION):
        return None
    path = parse_json(values.get(stamps.AGENT_PATH, ""))
    parent = trace.get_current_span(carried).get_span_context()
    return Scope(
        values[stamps.SESSION],
        values.get(stamps.USER, ""),
        tuple(encodable(str(name)) for name in path) if isinstance(path, list) else (),
        values.get(stamps.RUN, ""),
        parent if parent.is_valid else None,
        depth=count(values, stamps.DEPTH) or 0,
    )


def _around(runtime: Runtime, brings_prompt: bool) -> Scope | None:
    """The scope that a nested block stands in, with the run that is going on there."""
    scope = current_scope.get()
    if scope is None or scope.run or not scope.conversations:
        return scope
    with runtime.lock:
        conversation = runtime.conversations.here()
    # A framework's agent that no model asked for is given a task of its own.
    joins = conversation and (+conversation.awaited or not brings_prompt)
    return replace(scope, run=conversation.run if conversation and joins else "")
