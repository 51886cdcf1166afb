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
from loopstop_detection.messages import Message, ToolCall, ToolResult, Turn
from loopstop_detection.step import Step

in_flight: ContextVar["ModelCall | None"] = ContextVar("loopstop_model_call", default=None)


class ModelCall:
    def __init__(self, runtime: Runtime, messages: Sequence[Message], newest: object) -> None:
        """Show the engine what this request brings: a plain loop's last result exists nowhere else.

        `newest` is the host's own object for the last message.
        """
        self._runtime = runtime
        self._turn = turn = Turn.of(messages)
        self._reply: Message | None = None
        self._returned_ns: int | None = None
        self._ticket: int | None = None
        runtime.gate.await_orders()
        with runtime.lock:
            runtime.catch_up()
            self._conversation = conversation = runtime.conversations.for_request(turn, newest)
            idle_ns = time.time_ns() - conversation.session.active_ns
            answers, prompt = self._news()
            self._note_tool_calls(answers)
            runtime.conversations.choose_run(conversation, prompt, idle_ns, aside=bool(answers))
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
                self._conversation.asked = ()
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

    def _news(self) -> tuple[list[tuple[ToolCall, ToolResult]], str | None]:
        """The tool results and the prompt that this request brings. A retry brings no results."""
        conversation, turn = self._conversation, self._turn
        if turn.continues != conversation.answered:
            return turn.answers, turn.prompt
        if len(conversation.asked) == 1 and turn.shorter == conversation.history and turn.newest:
            # Some loops append the result alone, as any role, and leave out the reply that asked for it.
            result = turn.newest.results[0] if turn.newest.results else ToolResult("", turn.newest.text)
            return [(conversation.asked[0], result)], None
        return [], turn.prompt

    def _note_tool_calls(self, answers: list[tuple[ToolCall, ToolResult]]) -> None:
        """Give a span to each call that had none."""
        conversation = self._conversation
        for call, result in answers:
            if conversation.ran[call.name]:
                conversation.ran[call.name] -= 1
                continue
            attributes = tool_attributes(call.name, call.id, call.arguments, result.content)
            start_ns = conversation.replied_ns or None
            self._runtime.journal.note(conversation, f"execute_tool {call.name}", attributes, start_ns)
        conversation.history, conversation.answered = self._turn.history, self._turn.continues
        conversation.asked = ()
        conversation.ran.clear()
        conversation.awaited.clear()

    def _span_ended(self, span: ReadableSpan) -> None:
        self._runtime.when_free(lambda: self._note_span(span))

    def _note_span(self, span: ReadableSpan) -> None:
        conversation = self._conversation
        if conversation.requests != self._number:
            # A stream that was left unread ends when it is collected. That delay is not model time.
            self._runtime.journal.add(conversation, self._run, span, end_ns=self._returned_ns)
            return
        conversation.reply_span = span.context
        self._runtime.journal.add(conversation, self._run, span, on_step=self._heard)

    def _heard(self, step: Step) -> None:
        self._reply = step.reply
        if step.reply:
            self._conversation.asked, self._conversation.replied_ns = step.reply.calls, step.end_ns
            self._conversation.awaited.update(call.name for call in step.reply.calls)
        conversations = self._runtime.conversations
        if self._ticket is not None and conversations.withdraw(self._ticket):
            self._ticket = conversations.leave_answered(self._conversation, self._turn, self._reply)
