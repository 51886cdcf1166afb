"""Every finished span passes here: it is stamped, judged by the local engine, and queued for export."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, Status, StatusCode

from loopstop._internal import tracing
from loopstop._internal.errors import logger
from loopstop._internal.exchange import HISTORY
from loopstop._internal.work import Conversation
from loopstop_detection import stamps
from loopstop_detection.dialects import read_step
from loopstop_detection.findings import Action, Finding
from loopstop_detection.messages import Turn
from loopstop_detection.span import Span
from loopstop_detection.step import Step, handoff_target
from loopstop_detection.text import encodable

Sink = Callable[[ReadableSpan, Step], None]

# Shown every step of this process, under its lock. `loopstop.testing` counts with one.
watchers: list[Callable[[Conversation, Step], None]] = []


class Journal:
    def __init__(self, lock: threading.RLock, resource: Resource, sink: Sink, enforce: bool) -> None:
        self._lock = lock
        self._resource = resource
        self._sink = sink
        self._enforce = enforce
        self._waiting: deque[tuple[Conversation, str, ReadableSpan, Turn | None]] = deque()
        self._writing = False
        self.on_kill: Callable[[], None] = lambda: None
        self.pause: Callable[[Conversation, Finding], bool] = lambda *_: False
        self.spares: Callable[[Conversation], bool] = lambda _: False

    def add(self, conversation: Conversation, run: str, span: ReadableSpan, turn: Turn | None = None) -> None:
        """`turn` is what the span's history comes to, if that is known. It saves reading it all again."""
        with self._lock:
            # A finding adds a span of its own, and the garbage collector can end a stream's span at any
            # point. Either waits its turn rather than enter the engine halfway through a step.
            self._waiting.append((conversation, run, span, turn))
            if self._writing:
                return
            self._writing = True
            try:
                while self._waiting:
                    self._write(*self._waiting.popleft())
            finally:
                self._writing = False

    def note(
        self,
        conversation: Conversation,
        name: str,
        attributes: Mapping[str, Any],
        start_ns: int | None = None,
        end_ns: int | None = None,
    ) -> None:
        """Add a span that is over already."""
        run, scope = conversation.run, conversation.scope
        parent = conversation.reply_span or (scope.parent if scope else None)
        routed = tracing.span_context(parent, lambda span: self.add(conversation, run, span))
        tracing.tracer().start_span(name, routed, attributes=attributes, start_time=start_ns).end(end_ns)

    def _write(self, conversation: Conversation, run: str, span: ReadableSpan, turn: Turn | None) -> None:
        session = conversation.session
        session.sequence += 1
        session.active_ns = time.time_ns()
        stamped = self._stamped(conversation, run, span)
        read = _engine_span(stamped)
        if turn:
            read.attributes = {key: value for key, value in read.attributes.items() if key != HISTORY}
        step = read_step(read)
        step.turn = turn or step.turn
        news = session.engine.judge.news
        try:
            findings = session.engine.observe(step)
            conversation.note_news(session.engine.judge.news - news)
        finally:
            # After the engine, since what it made of the content goes along where the content does not.
            self._sink(stamped, step)
        for finding in findings:
            self._found(conversation, finding)
        if session.lookout:
            conversation.danger = session.lookout.after(step, conversation.danger)
        for watcher in watchers:
            watcher(conversation, step)

    def _stamped(self, conversation: Conversation, run: str, span: ReadableSpan) -> ReadableSpan:
        attributes = {
            **({stamps.STATE: f"advance {conversation.advances}"} if conversation.advances else {}),
            **(span.attributes or {}),
            **({stamps.USER: conversation.user} if conversation.user else {}),
            **({stamps.AGAIN: True} if conversation.asks_again else {}),
            stamps.SESSION: conversation.session.id,
            stamps.AGENT: _giver(conversation, span) or conversation.agent_path[-1],
            stamps.AGENT_PATH: conversation.agent_path,
            stamps.DEPTH: conversation.depth,
            stamps.RUN: run,
            stamps.BRANCH: conversation.id,
            stamps.STREAM: conversation.session.stream,
            stamps.SEQUENCE: conversation.session.sequence,
        }
        status = span.status
        return ReadableSpan(
            name=encodable(span.name),
            context=span.context,
            parent=span.parent,
            resource=self._resource,
            attributes={key: encodable(v) if isinstance(v, str) else v for key, v in attributes.items()},
            kind=span.kind,
            status=Status(status.status_code, encodable(status.description))
            if status.description
            else status,
            start_time=span.start_time,
            end_time=span.end_time,
            instrumentation_scope=span.instrumentation_scope,
        )

    def _found(self, conversation: Conversation, finding: Finding) -> None:
        session = conversation.session
        stops = self._enforce and finding.stops and not self.spares(conversation)
        is_paused = stops and finding.pause is not None and self.pause(conversation, finding)
        if finding.pause and not is_paused:
            # Nobody could approve it, so its time is up at once.
            stops &= finding.pause.then == "kill"
        if stops and not is_paused:
            session.latch(finding)
            self.on_kill()
        if finding.id in session.told:
            return
        session.told[finding.id] = None
        self.note(conversation, "loopstop.finding", {stamps.FINDING: finding.model_dump_json()})
        if not stops:
            lead = "warns" if finding.action is Action.WARN else "would have stopped this agent"
            logger.warning("Loopstop %s: %s.", lead, finding.message)


def _giver(conversation: Conversation, span: ReadableSpan) -> str:
    """The node of a graph that makes this hand-off, if it is one."""
    tool = conversation.holder and (span.attributes or {}).get("gen_ai.tool.name")
    return conversation.holder if tool and handoff_target(str(tool)) else ""


def _engine_span(span: ReadableSpan) -> Span:
    assert span.context
    return Span(
        trace_id=f"{span.context.trace_id:032x}",
        span_id=_span_id(span.context),
        parent_id=_span_id(span.parent),
        name=span.name,
        start_ns=span.start_time or 0,
        end_ns=span.end_time or 0,
        attributes=span.attributes or {},
        resource=span.resource.attributes,
        error=span.status.status_code is StatusCode.ERROR,
    )


def _span_id(span: SpanContext | None) -> str:
    return f"{span.span_id:016x}" if span else ""
