"""A tracer provider of our own. The host's provider, sampler and exporters never see or shape our spans."""

import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import cast

from opentelemetry import context, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from loopstop._internal.errors import shielded

OnEnd = Callable[[ReadableSpan], None]

_OPEN_SPANS = 4096
_ON_END = context.create_key("loopstop.on_end")
_environment_lock = threading.RLock()


class _Ids(IdGenerator):
    """The SDK's own draws on `random`: it would disturb a seeded host, and repeat its ids with the seed."""

    def generate_span_id(self) -> int:
        return secrets.randbits(64) or 1

    def generate_trace_id(self) -> int:
        return secrets.randbits(128) or 1


class _Router(SpanProcessor):
    """Hands each finished span to the callback that was in its context when it started."""

    def __init__(self) -> None:
        self.open: dict[int, OnEnd] = {}

    def on_start(self, span: Span, parent_context: context.Context | None = None) -> None:
        if on_end := context.get_value(_ON_END, parent_context):
            self.open[span.get_span_context().span_id] = cast(OnEnd, on_end)
            if len(self.open) > _OPEN_SPANS:
                # An agent's stream that is neither read nor closed may never end its span.
                self.open.pop(next(iter(self.open.copy())), None)

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and (on_end := self.open.pop(span.context.span_id, None)):
            with shielded("judging a step"):
                on_end(span)


_router = _Router()


def forget_parent() -> None:
    """After a fork, the spans that were open are the parent's to end."""
    global _environment_lock
    _environment_lock = threading.RLock()
    _router.open.clear()


@cache
def provider() -> TracerProvider:
    # Two results that a length limit had cut to one prefix would look like a repeat.
    limits = SpanLimits(max_span_attributes=SpanLimits.UNSET, max_span_attribute_length=SpanLimits.UNSET)
    # People set OTEL_SDK_DISABLED to silence a framework's telemetry, not to lose their kill switch.
    with environment("OTEL_SDK_DISABLED", "false"):
        made = TracerProvider(
            ALWAYS_ON, Resource.get_empty(), shutdown_on_exit=False, id_generator=_Ids(), span_limits=limits
        )
    made.add_span_processor(_router)
    return made


@cache
def tracer() -> trace.Tracer:
    return provider().get_tracer("loopstop")


def span_context(parent: trace.SpanContext | None, on_end: OnEnd) -> context.Context:
    """A context that holds nothing of the host's, in which to start one of our spans."""
    routed = context.set_value(_ON_END, on_end, context.Context())
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), routed) if parent else routed


def host_span() -> trace.SpanContext | None:
    """The host's own current span, under which ours join its trace."""
    current = trace.get_current_span().get_span_context()
    return current if current.is_valid else None


def mark_failed(span: trace.Span, kind: str) -> None:
    span.set_status(trace.StatusCode.ERROR)
    span.set_attribute("error.type", kind)


@contextmanager
def environment(variable: str, value: str) -> Iterator[None]:
    """For settings that a library takes only from the environment, and reads once."""
    # Without the lock, a second thread would take our value for the host's, and leave it set.
    with _environment_lock:
        before = os.environ.get(variable)
        os.environ[variable] = value
        try:
            yield
        finally:
            if before is None:
                os.environ.pop(variable, None)
            else:
                os.environ[variable] = before
