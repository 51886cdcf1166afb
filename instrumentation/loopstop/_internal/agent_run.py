"""A framework's agent at work, from its entry point to its return.

Frameworks retry an ordinary exception, rewrap it, or hand it to the model as a tool's error. So inside an
entry point the gate raises an Unwind, and whatever has become of it on the way out turns into AgentKilled.
"""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, aclosing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from loopstop._internal import lifecycle
from loopstop._internal.belonging import current_scope, leave_lapsed_loan
from loopstop._internal.content import as_text
from loopstop._internal.errors import AgentKilled, kill_within, shielded
from loopstop._internal.scopes import open_block
from loopstop._internal.stepping import stepped, stepped_async
from loopstop._internal.work import Conversation, Scope, within
from loopstop_detection.messages import ToolCall
from loopstop_detection.text import encodable


@dataclass(frozen=True)
class Entry:
    # The framework's object. While it is at work, its other entry points are part of the same call.
    owner: object
    agent: str | None = None
    # What it was asked, as text or plain data. Asked the same again straight after a kill, it is refused.
    prompt: object = None
    # The framework's own name for the conversation. It yields to any session around the call.
    session: object = None
    # Whether it talks to its model in one line, even where it rewrites the history as it goes.
    one_conversation: bool = False
    user: str = ""
    # False where the framework lets an ordinary exception through, and the caller's own code runs inside.
    unwinds: bool = True
    # Whether it only arranges other agents. They then stand in its place, as peers, and no deeper.
    is_team: bool = False
    # For an agent that writes its calls as words or code: those that a reply asks for. The rest is narration.
    calls_in_text: Callable[[str], Sequence[ToolCall]] | None = None
    # The exceptions by which it pauses or passes on control, which are no failures.
    steers_by: tuple[type[BaseException], ...] = ()


class AgentRun:
    """With no entry, or after a fault of ours, it lets everything pass."""

    def __init__(self, describe: Callable[[], Entry | None]) -> None:
        self._scope: Scope | None = None
        self._conversation: Conversation | None = None
        self._around = current_scope.get()
        self._no_failures: tuple[type[BaseException], ...] = (GeneratorExit,)
        self._close: Callable[[BaseException | None], None] | None = None
        with shielded("starting an agent"):
            if not lifecycle.is_disabled() and (entry := describe()) and not _is_at_work(entry.owner):
                self._open(entry)

    def inside(self) -> AbstractContextManager[None]:
        """What runs in this block, and the tasks that it starts, are this agent's work."""
        return within(self._scope) if self._scope else nullcontext()

    def admit(self) -> None:
        """Raises if the agent is not to start, or to go on."""
        if self._conversation:
            with shielded("checking for a kill"), self.inside():
                self._runtime.gate.check(self._conversation)

    @contextmanager
    def ending(self) -> Iterator[None]:
        """The agent ends with this block. If any of its work was refused, the block raises AgentKilled."""
        try:
            yield
        except BaseException as error:
            if (killed := self.end(error)) and killed is not error:
                raise killed from None
            raise
        if killed := self.end(None):
            raise killed

    @contextmanager
    def whole(self) -> Iterator[None]:
        with self.ending(), self.inside():
            self.admit()
            yield

    def end(self, error: BaseException | None) -> AgentKilled | None:
        """Returns the kill that the caller is to get in place of the framework's own outcome."""
        if self._close is None:
            return None
        close, self._close, killed = self._close, None, None
        with shielded("ending an agent"):
            killed = self._kill_behind(error)
            if killed and self._around and self._around.block:
                self._around.block.lost_an_agent = True
            close(killed or (None if isinstance(error, self._no_failures) else error))
        return killed

    def _open(self, entry: Entry) -> None:
        self._runtime = runtime = lifecycle.runtime()
        runtime.gate.await_orders()
        leave_lapsed_loan()
        named = "" if current_scope.get() or entry.session is None else str(entry.session)
        scope, self._close = open_block(runtime, named, entry.user, entry.agent or "", None, entry.owner)
        assert scope.block
        scope.one_conversation, scope.block.unwinds = entry.one_conversation, entry.unwinds
        scope.is_team = entry.is_team
        scope.calls_in_text = entry.calls_in_text
        self._no_failures += entry.steers_by
        with runtime.lock, within(scope):
            conversation = runtime.conversations.here()
            assert conversation
            if not scope.run:
                idle_ns = time.time_ns() - conversation.session.active_ns
                # A prompt that cannot be read is taken for a new one.
                prompt = None if entry.prompt is None else as_text(entry.prompt) or conversation.id
                runtime.runs.start(conversation, prompt, idle_ns)
                scope.run = conversation.run
        self._scope, self._conversation = scope, conversation

    def _kill_behind(self, error: BaseException | None) -> AgentKilled | None:
        if self._scope is None or self._scope.block is None or _is_the_hosts_own(error):
            return None
        refusal = self._scope.block.refusal
        if error is None and refusal is None and not self._scope.block.lost_an_agent:
            return None
        # The latch decides, since the exception may have become anything on its way here.
        return self._runtime.gate.refusal(self._conversation) or refusal or kill_within(error)


def hand_over(agent: str) -> None:
    """Another agent takes over the work that is going on here."""
    with shielded("noting a hand-off"):
        if (scope := current_scope.get()) and scope.block and scope.block.owner is not None:
            with lifecycle.runtime().lock:
                scope.agent_path = (*scope.agent_path[:-1], encodable(agent))


def _is_at_work(owner: object) -> bool:
    scope = current_scope.get()
    # Through a tool, an agent may really be starting itself.
    return bool(scope and scope.block and scope.block.open and scope.block.owner is owner and not scope.tool)


def _is_the_hosts_own(error: BaseException | None) -> bool:
    """Ctrl-C, an exit, a cancellation or a closed stream."""
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup((KeyboardInterrupt, SystemExit)) is not None
    return error is not None and not isinstance(error, Exception) and not kill_within(error)


# Each of these makes a wrapt wrapper. `describe` is given the instance, and the call's args and kwargs.
Describe = Callable[[Any, tuple[Any, ...], dict[str, Any]], Entry | None]
Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


def entry_point(describe: Describe) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        with AgentRun(lambda: describe(instance, args, kwargs)).whole():
            return wrapped(*args, **kwargs)

    return wrapper


def async_entry_point(describe: Describe) -> Wrapper:
    async def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        await lifecycle.await_orders()
        with AgentRun(lambda: describe(instance, args, kwargs)).whole():
            return await wrapped(*args, **kwargs)

    return wrapper


def streaming_entry_point(describe: Describe) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        # A web framework reads the stream after the block that made it has ended.
        made_in = current_scope.get()

        def stream() -> Iterator[Any]:
            with within(made_in or current_scope.get()):
                run = AgentRun(lambda: describe(instance, args, kwargs))
            with run.ending():
                run.admit()
                return (yield from stepped(lambda: wrapped(*args, **kwargs), run.inside))  # type: ignore[no-any-return]

        return stream()

    return wrapper


def async_streaming_entry_point(describe: Describe) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        made_in = current_scope.get()

        async def stream() -> AsyncIterator[Any]:
            await lifecycle.await_orders()
            with within(made_in or current_scope.get()):
                run = AgentRun(lambda: describe(instance, args, kwargs))
            with run.ending():
                run.admit()
                async with aclosing(stepped_async(lambda: wrapped(*args, **kwargs), run.inside)) as items:
                    async for item in items:
                        yield item

        return stream()

    return wrapper
