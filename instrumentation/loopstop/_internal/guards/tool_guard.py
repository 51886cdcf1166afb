"""What a `@loopstop.tool` function gets besides the gate: its rate limit, and the sanitiser."""

import asyncio
import threading
import time
from contextlib import suppress
from typing import TypeVar

from loopstop._internal.content import as_text
from loopstop._internal.cut_off import interrupted_by_a_kill
from loopstop._internal.errors import RateLimited, shielded
from loopstop._internal.guards import quota_line
from loopstop._internal.guards.limits import Limit
from loopstop._internal.guards.quota_line import Asked
from loopstop._internal.holds import is_on_a_loop, would_block_a_loop
from loopstop._internal.tool_call import ToolCall
from loopstop_detection import guards
from loopstop_detection.quotas import ASK_AGAIN_SECONDS
from loopstop_detection.sanitiser import Sanitiser

R = TypeVar("R")

_LONGEST_SLEEP_SECONDS = 3600


class ToolGuard:
    """Used inside `call.running()`, so that a wait or a refusal is on the call's span."""

    def __init__(self, call: ToolCall, name: str, own: Limit | None) -> None:
        self._call, self._name = call, name
        self._limit: Limit | None = None
        self._sanitiser: Sanitiser | None = None
        self._began = time.monotonic()
        self._session = call.conversation.session.id if call.conversation else ""
        self._refused_for = 0.0
        with shielded("reading a tool's rules"):
            self._read_rules(own)

    def wait_for_turn(self) -> None:
        waited, can_wait = False, not would_block_a_loop()
        while True:
            if asked := self._ask(can_wait):
                self._sleep(quota_line.ANSWER_SECONDS, asked)
            if not (seconds := self._until_turn(can_wait, asked)):
                break
            waited = True
            self._sleep(seconds)
            if runtime := self._call.runtime:
                # A pause may have come meanwhile.
                with shielded("checking for a pause"):
                    runtime.gate.admit(self._call.conversation)
        if waited:
            self._note_wait()

    async def await_turn(self) -> None:
        """A kill cancels this wait as it would the tool."""
        waited, can_wait = False, is_on_a_loop()
        while True:
            # Under trio, asking would hold up the loop, so the call is counted here.
            if asked := self._ask(can_wait) if can_wait else None:
                await _answer_to(asked)
            if not (seconds := self._until_turn(can_wait, asked)):
                break
            waited = True
            await asyncio.sleep(seconds)
            if runtime := self._call.runtime:
                with shielded("checking for a pause"):
                    await runtime.gate.await_approval(self._call.conversation)
                    runtime.gate.check(self._call.conversation)
        if waited:
            self._note_wait()

    def returned(self, result: R) -> R:
        """The span gets what the tool gave, and the caller what the sanitiser leaves of it."""
        self._call.returned(result)
        with shielded("sanitising a tool's result"):
            if self._sanitiser and (clean := self._sanitiser.value(result)) is not result:
                self._note(guards.SANITISED, self._sanitiser.removed)
                if running := self._call.running_tool:
                    running.original = as_text(result)
                return clean
        return result

    def _read_rules(self, own: Limit | None) -> None:
        if (runtime := self._call.runtime) is None:
            return
        settings, conversation = runtime.settings, self._call.conversation
        agent = conversation.agent_path[-1] if conversation else settings.service
        rules = settings.policy.rules(settings.service, agent, self._name)
        self._limit = own
        if settings.observe or rules.mode == "observe":
            return
        named = settings.policy.tools.get(self._name)
        if own is None or (named and "calls" in named.rate_limit.model_fields_set):
            given = rules.rate_limit
            self._limit = (
                Limit(given.calls, given.seconds, given.action, given.shared) if given.calls else None
            )
        if self._limit:
            self._limit = self._limit._replace(local_calls=rules.rate_limit.local_calls)
        if rules.guards.sanitise:
            self._sanitiser = Sanitiser(rules.detectors.hint.phrases)

    def _ask(self, can_wait: bool) -> Asked | None:
        """Put the question to the server, if the limit is shared and the answer is not known."""
        limit, runtime = self._limit, self._call.runtime
        if limit and limit.shared and runtime:
            with shielded("asking for a tool's turn"):
                windows, waits = runtime.shared_windows, can_wait and limit.action == "wait"
                self._refused_for = windows.refused_for(self._name, limit, self._session)
                if not self._refused_for and (asked := windows.ask(self._name, limit, self._session, waits)):
                    self._note(guards.RETRY_AFTER, quota_line.ANSWER_SECONDS)
                    return asked
        return None

    def _until_turn(self, can_wait: bool, asked: Asked | None) -> float:
        """0 if the call may run now, and is counted."""
        limit, runtime, seconds = self._limit, self._call.runtime, 0.0
        if limit is None or runtime is None:
            return 0
        with shielded("counting a call against its rate limit"):
            if limit.shared:
                shared = runtime.shared_windows
                seconds = self._refused_for or shared.settle(self._name, limit, self._session, asked)
            else:
                seconds = runtime.windows.take(self._name, limit.calls, limit.seconds)
        if seconds or asked:
            # Also before a wait: if that is cut off, the tool has not run.
            self._note(guards.RETRY_AFTER, seconds)
        if seconds and (limit.action == "raise" or not can_wait):
            raise RateLimited(self._name, seconds)
        return min(seconds, ASK_AGAIN_SECONDS if limit.shared else _LONGEST_SLEEP_SECONDS)

    def _sleep(self, seconds: float, until: Asked | None = None) -> None:
        assert self._call.runtime
        over = threading.Event()
        if until:
            until.add_done_callback(lambda _: over.set())
        with interrupted_by_a_kill(self._call.runtime.gate, self._call.conversation, over.set):
            over.wait(seconds)

    def _note_wait(self) -> None:
        self._note(guards.RETRY_AFTER, 0)
        self._note(guards.WAITED, time.monotonic() - self._began)

    def _note(self, key: str, number: float) -> None:
        if running := self._call.running_tool:
            running.span.set_attribute(key, number)


async def _answer_to(asked: Asked) -> None:
    loop, over = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: Asked) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(over.set)

    asked.add_done_callback(wake)
    timer = loop.call_later(quota_line.ANSWER_SECONDS, over.set)
    try:
        await over.wait()
    finally:
        timer.cancel()
