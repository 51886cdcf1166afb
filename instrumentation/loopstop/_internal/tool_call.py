"""One call of a `@loopstop.tool` function on its way through the gate."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import Span, StatusCode

from loopstop._internal import tracing
from loopstop._internal.content import as_text, tool_attributes
from loopstop._internal.conversations import Scope, current_scope
from loopstop._internal.errors import kill_within, shielded
from loopstop._internal.runtime import Runtime


class ToolCall:
    def __init__(self) -> None:
        self._span: Span | None = None
        self._outer = current_scope.get()

    def start(self, runtime: Runtime, name: str, arguments: object) -> None:
        """Raises AgentKilled if the tool is not to run."""
        runtime.gate.await_orders()
        with runtime.lock:
            conversation = runtime.conversations.here(name)
        runtime.gate.check(conversation)
        if conversation is None:
            return
        with runtime.lock:
            conversation.awaited[name] -= 1
            conversation.ran[name] += 1
        run, outer = conversation.run, self._outer
        parent = conversation.reply_span or (outer.parent if outer else None)
        routed = tracing.span_context(parent, lambda span: runtime.journal.add(conversation, run, span))
        attributes = tool_attributes(name, "", arguments, None)
        self._span = tracing.tracer().start_span(f"execute_tool {name}", routed, attributes=attributes)
        # What the tool starts is part of this run, and stops with it.
        current_scope.set(
            Scope(
                conversation.session.id,
                conversation.user,
                conversation.agent_path,
                run,
                self._span.get_span_context(),
                outer.block if outer else None,
                conversation.depth,
            )
        )

    def returned(self, result: object) -> None:
        with shielded("noting a tool's result"):
            if self._span and (text := as_text("null" if result is None else result)) is not None:
                self._span.set_attribute("gen_ai.tool.call.result", text)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._span:
                self._span.set_status(StatusCode.ERROR)
                self._span.set_attribute("error.type", type(error).__qualname__)
                # A cancelled or killed call has no result. Any other failure is one.
                if isinstance(error, Exception) and not kill_within(error):
                    with shielded("noting a tool's failure"):
                        self.returned(f"{type(error).__qualname__}: {error}")
            raise
        finally:
            current_scope.set(self._outer)
            if self._span:
                self._span.end()
