"""Ending a wait when the work that waits is killed."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from loopstop._internal.errors import AgentKilled
from loopstop._internal.gate import Gate
from loopstop._internal.work import Conversation


@contextmanager
def interrupted_by_a_kill(
    gate: Gate, conversation: Conversation | None, interrupt: Callable[[], None]
) -> Iterator[None]:
    """`interrupt` is to end the block in any way. It is called from any thread, and never afterwards."""
    kills: list[AgentKilled] = []

    def on_kill(killed: AgentKilled) -> None:
        kills.append(killed)
        interrupt()

    try:
        with gate.watching(conversation, on_kill):
            yield
    except Exception:
        if not kills:
            raise
    if kills:
        gate.refuse(conversation, kills[0])


@contextmanager
def cancelled_by_a_kill(gate: Gate, conversation: Conversation | None) -> Iterator[None]:
    """Works as `asyncio.timeout` does: the host sees the kill, and no cancellation but its own."""
    task = _current_task()
    if task is None:
        yield
        return
    cancels_before, waiting = task.cancelling(), True
    kills: list[AgentKilled] = []

    def cancel(killed: AgentKilled) -> None:
        if waiting:
            kills.append(killed)
            task.cancel()

    def on_kill(killed: AgentKilled) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            task.get_loop().call_soon_threadsafe(cancel, killed)

    try:
        with gate.watching(conversation, on_kill):
            yield
    except asyncio.CancelledError:
        if not kills or task.cancelling() > cancels_before + 1:
            raise
    except Exception:
        if not kills:
            raise
    finally:
        waiting = False
        if kills:
            task.uncancel()
    if kills:
        gate.refuse(conversation, kills[0])


def _current_task() -> "asyncio.Task[object] | None":
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None  # Under trio, the wait ends by itself and the next gate refuses.
