"""A session as W3C `traceparent` and `baggage` values, and back."""

import hmac
from collections.abc import Mapping
from contextlib import suppress

import orjson
from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic import ValidationError

from loopstop._internal.belonging import Belonging, current_scope
from loopstop._internal.carriers import baggage
from loopstop._internal.runtime import Runtime
from loopstop._internal.work import LONGEST_PATH, Conversation, Scope
from loopstop_detection import stamps
from loopstop_detection.dialects.attributes import count
from loopstop_detection.findings import Finding
from loopstop_detection.text import encodable, parse_json, printable

_USER = "loopstop.user.id"
_CALLERS = "loopstop.callers"
_KILL = "loopstop.kill"
_SIGNATURE = "loopstop.signature"
_MOST_CALLERS = 8
_LOCK_PATIENCE_SECONDS = 1.0
_TRACE_CONTEXT = TraceContextTextMapPropagator()


def asked_for(runtime: Runtime) -> dict[str, str]:
    """The headers for a caller who knows that its work goes on elsewhere."""
    with runtime.lock:
        conversation = runtime.conversations.here()
        return _write(runtime, _scope_of(conversation), conversation) if conversation else {}


def unasked(runtime: Runtime) -> dict[str, str]:
    """The headers for any request or child. Making them starts nothing, and guesses at nothing."""
    # This may be a log handler's request, and the lock's holder may be waiting for that handler.
    if not runtime.lock.acquire(timeout=_LOCK_PATIENCE_SECONDS):
        scope = current_scope.get()
        return _headers(runtime, scope, None) if scope else {}
    try:
        conversation = runtime.conversations.here(begin=False)
        if scope := current_scope.get():
            return _write(runtime, _scope_of(conversation) if conversation else scope, conversation)
        # A thread goes from job to job, so its last conversation may have nothing to do with this one.
        is_one_job = Belonging.here().in_request
        if conversation and (conversation.is_running_tools() or (is_one_job and not conversation.refusals)):
            return _write(runtime, _scope_of(conversation), conversation)
    finally:
        runtime.lock.release()
    return {}


def is_signed(members: Mapping[str, str], token: str) -> bool:
    return hmac.compare_digest(members.get(_SIGNATURE, "").encode(), _signature(members, token).encode())


def read(runtime: Runtime, headers: Mapping[str, str]) -> Scope | None:
    """The sender's scope. If its run has been killed there, it is now killed here too."""
    headers = {key.lower(): value for key, value in headers.items()}
    members = {key: encodable(value) for key, value in baggage.read(headers.get("baggage", "")).items()}
    if not members:
        return None
    path = parse_json(members.get(stamps.AGENT_PATH, ""))
    parent = trace.get_current_span(_TRACE_CONTEXT.extract(headers, context.Context())).get_span_context()
    scope = Scope(
        members[baggage.SESSION],
        members.get(_USER, ""),
        tuple(encodable(str(name)) for name in path[-LONGEST_PATH:]) if isinstance(path, list) else (),
        members.get(stamps.RUN, ""),
        parent if parent.is_valid else None,
        depth=count(members, stamps.DEPTH) or 0,
        callers=tuple(filter(None, members.get(_CALLERS, "").split("-")))[:_MOST_CALLERS],
    )
    if _KILL in members and scope.run and not runtime.settings.observes():
        with suppress(ValidationError), runtime.lock:
            finding = Finding.model_validate_json(members[_KILL])
            bounded = {"runs": (scope.run,), "message": printable(finding.message)}
            runtime.conversations.begin(scope).session.latch(finding.model_copy(update=bounded))
    return scope


def taken_up(runtime: Runtime, sender: Scope) -> Scope:
    """This service as the sender's sub-agent. An agent that starts in it stands in its place."""
    path = (*sender.agent_path, encodable(runtime.settings.service))[-LONGEST_PATH:]
    scope = Scope(sender.session_id, sender.user, path, sender.run, sender.parent, is_team=True)
    scope.depth, scope.callers = sender.depth + 1, sender.callers
    return scope


def _scope_of(conversation: Conversation) -> Scope:
    parent = conversation.reply_span or (conversation.scope.parent if conversation.scope else None)
    session_id, user, path = conversation.session.id, conversation.user, conversation.agent_path
    depth, callers = conversation.depth, conversation.callers
    return Scope(session_id, user, path, conversation.run, parent, depth=depth, callers=callers)


def _write(runtime: Runtime, scope: Scope, conversation: Conversation | None) -> dict[str, str]:
    # With no server, this is the only way that the receiver can hear of the kill.
    kill = (conversation or runtime.conversations.begin(scope)).session.kill_on(scope.run)
    return _headers(runtime, scope, kill)


def _headers(runtime: Runtime, scope: Scope, kill: Finding | None) -> dict[str, str]:
    values = {
        baggage.SESSION: scope.session_id,
        stamps.RUN: scope.run,
        _USER: scope.user,
        stamps.DEPTH: str(scope.depth),
        stamps.AGENT_PATH: orjson.dumps(scope.agent_path).decode(),
        _CALLERS: "-".join(list(dict.fromkeys((*scope.callers, runtime.signet)))[:_MOST_CALLERS]),
        _KILL: kill.model_copy(update={"steps": (), "last_progress": None}).model_dump_json() if kill else "",
    }
    members = {key: value for key, value in values.items() if value}
    if runtime.settings.token:
        members[_SIGNATURE] = _signature(members, runtime.settings.token)
    headers = {"baggage": baggage.write(members)}
    if scope.parent:
        span = trace.NonRecordingSpan(scope.parent)
        _TRACE_CONTEXT.inject(headers, trace.set_span_in_context(span, context.Context()))
    return headers


def _signature(members: Mapping[str, str], token: str) -> str:
    signed = baggage.write({key: members[key] for key in sorted(members) if key != _SIGNATURE})
    return hmac.digest(token.encode(errors="replace"), signed.encode(), "sha256")[:16].hex()
