"""One model request on its way through the gate."""

import time
from contextlib import AbstractContextManager
from dataclasses import replace

from opentelemetry import trace

from loopstop._internal import scratchpad, tracing
from loopstop._internal.belonging import current_scope, latest_conversation, traced_within
from loopstop._internal.carriers import lenders
from loopstop._internal.content import tool_attributes
from loopstop._internal.cut_off import cancelled_by_a_kill
from loopstop._internal.errors import kill_within, shielded
from loopstop._internal.exchange import HISTORY, Answer, Request, is_whole, model_attributes
from loopstop._internal.gate import OnLoop
from loopstop._internal.holds import Held
from loopstop._internal.laps import visit_in
from loopstop._internal.plain_tools import functions_at_work
from loopstop._internal.runtime import Runtime
from loopstop._internal.work import Conversation
from loopstop_detection.messages import Message, ToolCall, ToolResult, Turn


class ModelCall:
    """Call `admit` before the request leaves, and then one of `answered` and `failed`."""

    def __init__(self, runtime: Runtime, request: Request, start_ns: int | None = None) -> None:
        """Show the engine what this request brings: a plain loop's last result exists nowhere else."""
        self.runtime = runtime
        self.request = request
        self._returned_ns: int | None = None
        self._ticket: int | None = None
        self.is_over = False
        # For its span: how the request was changed on its way out.
        self.notes: dict[str, int] = {}
        if (traced := traced_within.get()) is not None:
            traced.append(None)
        runtime.gate.await_orders()
        self._start_ns = start_ns or time.time_ns()
        conversations = runtime.conversations
        with runtime.lock:
            runtime.catch_up()
            request.messages = conversations.with_kept_reply(request.follows, request.messages)
            pad, grown = self._unroll()
            self._turn, self._is_as_sent = Turn.of(request.messages), bool(request.messages)
            self.conversation = conversation = conversations.for_request(self._turn, request, grown)
            conversation.scratchpad, conversation.functions = pad, functions_at_work()
            idle_ns = self._start_ns - conversation.session.active_ns
            answers, prompt = self._news()
            self._mark_observation()
            self.answers = answers
            self._note_tool_calls(answers)
            if visit := visit_in(conversation.scope):
                visit.note_taker(conversation, (call for call, _ in answers))
            runtime.runs.choose(conversation, prompt, idle_ns, aside=bool(answers))
            conversation.requests += 1
            conversation.is_asking = True
            runtime.attend(conversation)
            self._number, self._run = conversation.requests, conversation.run
        lenders.sweep()
        self._parent = conversation.scope.parent if conversation.scope else tracing.host_span()

    def check(self) -> None:
        with shielded("checking for a kill"):
            # A reply that found the lock busy is judged now, before its tools run.
            with self.runtime.lock:
                self.runtime.catch_up()
            self.runtime.gate.check(self.conversation)

    def admit(self, on_loop: OnLoop = "pass") -> None:
        """Waits out a pause. After a refusal the conversation waits for this request to be tried again."""
        try:
            self.check()
            with shielded("checking for a pause"):
                self.runtime.gate.admit(self.conversation, on_loop)
            if not self.is_over:
                # Time spent waiting for a person is not the model's.
                self._start_ns = max(self._start_ns, self.conversation.session.resumed_ns)
        except Held:
            raise
        except BaseException:
            self.is_over = True
            self.runtime.when_free(self._leave_unanswered)
            raise

    def cut_off(self) -> AbstractContextManager[None]:
        return cancelled_by_a_kill(self.runtime.gate, self.conversation)

    def began(self) -> None:
        """A stream has begun. Its reader may go on to the next request and never finish it."""
        with shielded("noting a reply"), self.runtime.lock:
            self._returned_ns = self.conversation.replied_ns = time.time_ns()
            self._ticket = self.runtime.conversations.leave_answered(self.conversation, self._turn, None)

    def answered(self, answer: Answer) -> None:
        if not self.is_over:
            self.is_over = True
            with shielded("noting a reply"):
                self.runtime.when_free(lambda: self._note_answer(answer))

    def failed(self, error: BaseException, answer: Answer | None = None) -> None:
        """`answer` is as much as had come."""

        def note() -> None:
            self._write_span(answer or Answer(), type(kill_within(error) or error).__qualname__)
            self._leave_unanswered()

        if not self.is_over:
            self.is_over = True
            with shielded("noting a failed request"):
                self.runtime.when_free(note)

    def _unroll(self) -> tuple[scratchpad.Scratchpad | None, Conversation | None]:
        """This request as a scratchpad, and the conversation whose own has grown into it."""
        latest, scope = latest_conversation.get(), current_scope.get()
        if scope and scope.block and scope.block.owner is not None and not scope.tool:
            return None, None  # The framework's adapter knows its turns.
        before = latest.scratchpad if latest and latest.scope is scope else None
        pad = scratchpad.read(self.request.messages, before, latest.said if latest else "")
        if pad is None or not pad.replies:
            return pad, None
        self.request.messages = scratchpad.unrolled(self.request.messages, pad)
        return pad, latest

    def _news(self) -> tuple[list[tuple[ToolCall, ToolResult]], str | None]:
        """The tool results and the prompt that this request brings. A retry brings no results."""
        conversation, turn = self.conversation, self._turn
        if turn.continues != conversation.answered:
            return turn.answers, turn.prompt
        if len(conversation.asked) == 1 and turn.shorter == conversation.history and turn.newest:
            # Some loops append the result alone, as any role, and leave out the reply that asked for it.
            result = turn.newest.results[0] if turn.newest.results else ToolResult("", turn.newest.text)
            return [(conversation.asked[0], result)], None
        return [], turn.prompt

    def _mark_observation(self) -> None:
        """A framework that gives its tools' results in the user's voice has not given a new task."""
        scope, messages = self.conversation.scope, self.request.messages
        in_prose = self._turn.prompt and not self._turn.answers and messages[-1].role == "user"
        if in_prose and scope and scope.one_conversation and self.conversation.ran:
            self.request.messages = [*messages[:-1], replace(messages[-1], role="tool")]
            self._is_as_sent = False

    def _note_tool_calls(self, answers: list[tuple[ToolCall, ToolResult]]) -> None:
        """Give a span to each call that had none."""
        conversation, traced = self.conversation, self.conversation.session.traced_calls
        own = {call.id for call in conversation.asked}
        for call, result in answers:
            if conversation.ran[call.name]:
                conversation.ran[call.name] -= 1
            # Agents that share one history each send back the calls that the other made.
            elif call.id in own or call.id not in traced or (conversation.requests and not own):
                attributes = tool_attributes(call.name, call.id, call.arguments, result.content)
                times = (conversation.replied_ns or self._start_ns, self._start_ns)
                self.runtime.journal.note(conversation, f"execute_tool {call.name}", attributes, *times)
                conversation.session.note_traced(call.id)
        conversation.history, conversation.answered = self._turn.history, self._turn.continues
        conversation.asked = ()
        conversation.ran.clear()
        conversation.awaited.clear()

    def _note_answer(self, answer: Answer) -> None:
        conversation, conversations = self.conversation, self.runtime.conversations
        reply, scope = answer.reply, conversation.scope
        if reply and not reply.calls and scope and scope.calls_in_text:
            with shielded("reading a reply"):
                reply.calls = scope.calls_in_text(reply.text)
        conversation.is_asking &= conversation.requests != self._number
        self._write_span(answer)
        if answer.reply and conversation.requests == self._number:
            conversation.asked, conversation.said = answer.reply.calls, answer.reply.text.strip()
            conversation.awaited.update(call.name for call in answer.reply.calls)
            conversations.askers.note(conversation)
        if self._ticket is None or conversations.withdraw(self._ticket):
            names = self._names_for(answer.reply, answer.id)
            self._ticket = conversations.leave_answered(conversation, self._turn, answer.reply, names)

    def _names_for(self, reply: Message | None, answer_id: str) -> list[str]:
        """What a next request may call this reply, if it leaves the history to the provider."""
        names = [name for name in (answer_id, self.request.follows) if name] if self.request.kept else []
        if reply:
            self.runtime.conversations.keep_reply(names, reply)
        return names

    def _leave_unanswered(self) -> None:
        conversation, conversations = self.conversation, self.runtime.conversations
        if conversation.requests == self._number:
            conversation.asked, conversation.is_asking = (), False
            conversation.awaited.clear()
            conversations.leave_unanswered(conversation, self._turn)

    def _write_span(self, answer: Answer, error: str = "") -> None:
        conversation, request = self.conversation, self.request
        is_latest = conversation.requests == self._number
        # A stream that was left unread ends when it is collected. That delay is not model time.
        end_ns = (not is_latest and self._returned_ns) or time.time_ns()
        attributes = model_attributes(request, answer)
        # Hashes are made of the messages as the span has them.
        is_read = self._is_as_sent and self.runtime.settings.privacy.mode != "hash"
        turn = self._turn if is_read and is_whole(attributes[HISTORY]) else None
        routed = tracing.span_context(
            self._parent, lambda span: self.runtime.journal.add(conversation, self._run, span, turn)
        )
        span = tracing.tracer().start_span(
            f"chat {request.model}".strip(),
            routed,
            trace.SpanKind.CLIENT,
            attributes | self.notes,
            start_time=self._start_ns,
        )
        if error:
            tracing.mark_failed(span, error)
        if is_latest:
            conversation.reply_span, conversation.replied_ns = span.get_span_context(), end_ns
        span.end(end_ns)
