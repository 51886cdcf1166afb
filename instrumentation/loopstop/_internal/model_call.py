"""One model request on its way through the gate."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan

from loopstop._internal import tracing
from loopstop._internal.content import tool_attributes
from loopstop._internal.errors import shielded
from loopstop._internal.runtime import Runtime
from loopstop_detection.messages import Message, Turn
from loopstop_detection.step import Step

in_flight: ContextVar["ModelCall | None"] = ContextVar("loopstop_model_call", default=None)


class ModelCall:
    def __init__(self, runtime: Runtime, messages: Sequence[Message]) -> None:
        """Show the engine what this request brings: a plain loop's last result exists nowhere else."""
        self._runtime = runtime
        self._turn = turn = Turn.of(messages)
        self._reply: Message | None = None
        self._returned_ns: int | None = None
        self._ticket: int | None = None
        runtime.gate.await_orders()
        with runtime.lock:
            self._conversation = conversation = runtime.conversations.for_request(turn)
            idle_ns = time.time_ns() - conversation.session.active_ns
            self._note_tool_calls()
            runtime.conversations.choose_run(conversation, turn.prompt, idle_ns)
            conversation.requests += 1
            self._number, self._run = conversation.requests, conversation.run
        host_span = trace.get_current_span().get_span_context()
        parent = (
            conversation.scope.parent if conversation.scope else host_span if host_span.is_valid else None
        )
        # The instrumentor's span is to be started in this context.
        self.context = tracing.span_context(parent, self._span_ended)

    def check(self) -> None:
        with shielded("checking for a kill"):
            self._runtime.gate.check(self._conversation)

    @contextmanager
    def sending(self, streamed: bool) -> Iterator[None]:
        """Refuse the request, or let the block send it. A reply that comes after a kill is withheld."""
        token = in_flight.set(self)
        try:
            self.check()
            yield
            if not streamed:
                self.check()
        except BaseException:
            with shielded("noting a failed request"), self._runtime.lock:
                self._conversation.awaited.clear()
                self._runtime.conversations.leave_unanswered(self._conversation, self._turn)
            raise
        finally:
            in_flight.reset(token)
        with shielded("noting a reply"), self._runtime.lock:
            self._returned_ns = self._conversation.replied_ns = time.time_ns()
            self._ticket = self._runtime.conversations.leave_answered(
                self._conversation, self._turn, self._reply
            )

    def _note_tool_calls(self) -> None:
        """Give a span to each call whose result is here, unless it had one or this request is a retry."""
        conversation = self._conversation
        if self._turn.continues != conversation.answered:
            for call, result in self._turn.answers:
                if conversation.ran[call.name]:
                    conversation.ran[call.name] -= 1
                    continue
                attributes = tool_attributes(call.name, call.id, call.arguments, result.content)
                start_ns = conversation.replied_ns or None
                self._runtime.journal.note(conversation, f"execute_tool {call.name}", attributes, start_ns)
        conversation.answered = self._turn.continues
        conversation.ran.clear()
        conversation.awaited.clear()

    def _span_ended(self, span: ReadableSpan) -> None:
        conversation = self._conversation
        with self._runtime.lock:
            if conversation.requests != self._number:
                # A stream that was left unread ends when it is collected. That delay is not model time.
                self._runtime.journal.add(conversation, self._run, span, end_ns=self._returned_ns)
                return
            conversation.reply_span, conversation.replied_ns = span.context, time.time_ns()
            self._runtime.journal.add(conversation, self._run, span, on_step=self._heard)

    def _heard(self, step: Step) -> None:
        self._reply = step.reply
        self._conversation.awaited.update(call.name for call in (step.reply.calls if step.reply else ()))
        conversations = self._runtime.conversations
        if self._ticket is not None and conversations.withdraw(self._ticket):
            self._ticket = conversations.leave_answered(self._conversation, self._turn, self._reply)
