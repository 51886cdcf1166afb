"""One call of a tool, a `@loopstop.tool` function or a framework's, on its way through the gate."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Span

from loopstop._internal import lifecycle, tracing
from loopstop._internal.belonging import current_scope, use_loan
from loopstop._internal.carriers import lenders
from loopstop._internal.content import as_text, tool_attributes
from loopstop._internal.cut_off import cancelled_by_a_kill
from loopstop._internal.errors import kill_within, shielded
from loopstop._internal.guards.proposals import account_of, propose
from loopstop._internal.runtime import Runtime
from loopstop._internal.work import Conversation, Scope, within


@dataclass(frozen=True)
class ToolUse:
    name: str
    arguments: object
    call_id: str = ""
    # A function of the user's may also be a framework's tool, and is then traced by the framework's hook.
    by_framework: bool = True
    # The agent that takes over, if this call is a hand-off.
    hands_to: str = ""


@dataclass
class RunningTool:
    """What the code inside a traced call may add to it."""

    conversation: Conversation
    span: Span
    # The result before it was sanitised, which is the one to judge.
    original: str | None = None
    at_end: Callable[[], None] | None = None


class ToolCall:
    """Making one raises if the tool is not to run. With no use, or after a fault of ours, it does nothing."""

    def __init__(self, describe: Callable[[], ToolUse | None]) -> None:
        self.runtime: Runtime | None = None
        self.conversation: Conversation | None = None
        self.running_tool: RunningTool | None = None
        self._span: Span | None = None
        self._scope: Scope | None = None
        self._use: ToolUse | None = None
        with shielded("starting a tool call"):
            if not lifecycle.is_disabled() and (use := describe()):
                self._start(lifecycle.runtime(), use)

    @contextmanager
    def inside(self, awaited: bool = False) -> Iterator[None]:
        """What the tool starts is part of this run, and stops with it. A kill cuts off an awaited tool."""
        with ExitStack() as stack:
            if awaited and self.runtime:
                stack.enter_context(cancelled_by_a_kill(self.runtime.gate, self.conversation))
            if self._scope:
                stack.enter_context(within(self._scope))
            yield

    @contextmanager
    def ending(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            killed = kill_within(error)
            # A cancelled or killed call has no result. Any other failure is one.
            if isinstance(error, Exception) and not killed:
                with shielded("noting a tool's failure"):
                    self.returned(f"{type(error).__qualname__}: {error}")
            if self._span and not isinstance(error, GeneratorExit):
                tracing.mark_failed(self._span, type(killed or error).__qualname__)
            raise
        finally:
            if self._scope:
                self._scope.tool_is_over = True
                if self.running_tool and self.running_tool.at_end:
                    with shielded("noting progress"):
                        self.running_tool.at_end()
                lenders.sweep()
            if self._span:
                self._span.end()

    @contextmanager
    def running(self, awaited: bool = False) -> Iterator[None]:
        with self.ending(), self.inside(awaited):
            yield

    def returned(self, result: object, failed: bool = False) -> None:
        """`result` is what the tool gave, without any envelope whose ids differ from call to call."""
        with shielded("noting a tool's result"):
            result = (self.running_tool and self.running_tool.original) or result
            if self._span and (text := as_text("null" if result is None else result)) is not None:
                self._span.set_attribute("gen_ai.tool.call.result", text)
            if self._span and failed:
                tracing.mark_failed(self._span, "tool_error")

    def handed_to(self, agent: str) -> None:
        """For a call that only its result shows to be a hand-off."""
        if self._span:
            self._span.set_attribute("gen_ai.transfer.target.name", agent)

    def paused(self) -> None:
        """The call waits for an approval, or for a result from elsewhere. It counts when it has one."""
        with shielded("noting a paused tool call"):
            if self._span and self._use and self.runtime and self.conversation:
                span, self._span = self._span, None
                with self.runtime.lock:
                    self.conversation.note_paused(self._use.name, self._use.call_id)
                span.set_attribute("gen_ai.operation.name", "pause_tool")
                span.end()

    def _start(self, runtime: Runtime, use: ToolUse) -> None:
        runtime.gate.await_orders()
        outer = current_scope.get()
        with runtime.lock:
            conversations = runtime.conversations
            conversation = conversations.askers.of(use.name, use.call_id) or conversations.here(use.name)
        use_loan()
        runtime.gate.admit(conversation)
        self.runtime, self.conversation, self._use = runtime, conversation, use
        if conversation is None or (outer and outer.take_wrapper_of(use.name)):
            self.running_tool = outer.running if outer and conversation else None
            return
        run, account = conversation.run, account_of(runtime, conversation, use.name)
        with runtime.lock:
            # Counted in the same breath, or calls in parallel would all find room.
            if has_room := bool(use.hands_to) or propose(runtime, conversation, use.name):
                conversation.note_running(use.name, use.call_id)
                conversation.session.under_way[account] += 1
        if not has_room:
            runtime.gate.check(conversation)

        def ended(span: ReadableSpan) -> None:
            with runtime.lock:
                conversation.session.under_way -= Counter([account])
                runtime.journal.add(conversation, run, span)

        parent = conversation.reply_span or (outer.parent if outer else None)
        routed = tracing.span_context(parent, ended)
        attributes = tool_attributes(use.name, use.call_id, use.arguments, None)
        if use.hands_to:
            attributes["gen_ai.transfer.target.name"] = use.hands_to
        self._span = tracing.tracer().start_span(f"execute_tool {use.name}", routed, attributes=attributes)
        self.running_tool = RunningTool(conversation, self._span)
        self._scope = Scope(
            conversation.session.id,
            conversation.user,
            conversation.agent_path,
            run,
            self._span.get_span_context(),
            outer.block if outer else None,
            conversation.depth,
            tool=use.name,
            wraps_function=use.by_framework,
            running=self.running_tool,
            callers=conversation.callers,
        )
        runtime.attend(self._scope)
