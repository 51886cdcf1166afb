"""A call of a framework's model, which may use any provider.

If it goes through a client that is traced, that client's span is the record. If not, one is written here.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from loopstop._internal import lifecycle
from loopstop._internal.belonging import traced_within
from loopstop._internal.cut_off import cancelled_by_a_kill
from loopstop._internal.errors import shielded
from loopstop._internal.exchange import Answer, Request
from loopstop._internal.model_call import ModelCall
from loopstop._internal.runtime import Runtime
from loopstop._internal.work import Conversation
from loopstop_detection.messages import Turn


class FrameworkModelCall:
    """The request and the answer are read only if they are needed. Making one raises if it is refused."""

    def __init__(self, read_request: Callable[[], Request]) -> None:
        self._read_request = read_request
        self._runtime: Runtime | None = None
        self._conversation: Conversation | None = None
        self._traced: list[None] = []
        self._start_ns = time.time_ns()
        if (outer := traced_within.get()) is not None:
            outer.append(None)
        with shielded("checking for a kill"):
            if not lifecycle.is_disabled():
                self._runtime = lifecycle.runtime()
                self._conversation = self._runtime.working_for() or self._continued(self._runtime)
                self._runtime.gate.admit(self._conversation)

    @property
    def is_traced(self) -> bool:
        """Whether a client, or a model inside this one, has taken the call on."""
        return bool(self._traced)

    def check(self) -> None:
        if self._runtime:
            with shielded("checking for a kill"):
                self._runtime.gate.check(self._conversation)

    @contextmanager
    def inside(self, awaited: bool = False) -> Iterator[None]:
        """Around the framework's own call, or around each step of its stream."""
        outer, runtime = traced_within.get(), self._runtime
        traced_within.set(self._traced)
        try:
            with (
                cancelled_by_a_kill(runtime.gate, self._conversation)
                if awaited and runtime
                else nullcontext()
            ):
                yield
        except BaseException as error:
            if call := self._untraced():
                call.failed(error)
            raise
        finally:
            traced_within.set(outer)

    async def streamed(self, start: Callable[[], AsyncIterable[Any]]) -> AsyncGenerator[Any, None]:
        """The events of an awaited stream. A kill cuts it off, and none is handed on after one."""
        with self.inside():
            events, end = aiter(start()), object()
        try:
            while True:
                with self.inside(awaited=True):
                    if (event := await anext(events, end)) is end:
                        return
                    self.check()
                yield event
        finally:
            if hasattr(events, "aclose"):
                await events.aclose()

    def answered(self, read_answer: Callable[[], Answer]) -> None:
        """Raises if the reply is to be withheld."""
        if call := self._untraced():
            answer = Answer()
            with shielded("reading a reply"):
                answer = read_answer()
            call.answered(answer)
            call.admit()

    def _continued(self, runtime: Runtime) -> Conversation | None:
        """In a hand-written loop only the messages tell whose request this is. A new prompt may go on."""
        request = self._read_request()
        turn = Turn.of(request.messages)
        with runtime.lock:
            return runtime.conversations.continued_by(turn, request) if turn.prompt is None else None

    def _untraced(self) -> ModelCall | None:
        with shielded("reading a request"):
            if self._runtime and not self._traced:
                self._traced.append(None)
                return ModelCall(self._runtime, self._read_request(), self._start_ns)
        return None
