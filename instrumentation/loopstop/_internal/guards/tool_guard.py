"""What a `@loopstop.tool` function gets besides the gate: its rate limit, and the sanitiser."""

import asyncio
import sys
import threading
import time
from typing import TypeVar

from loopstop._internal.content import as_text
from loopstop._internal.cut_off import interrupted_by_a_kill
from loopstop._internal.errors import RateLimited, shielded
from loopstop._internal.guards.limits import Limit
from loopstop._internal.tool_call import ToolCall
from loopstop_detection import guards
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
        with shielded("reading a tool's rules"):
            self._read_rules(own)

    def wait_for_turn(self) -> None:
        runtime, conversation, waited = self._call.runtime, self._call.conversation, False
        while runtime and (seconds := self._until_turn(can_wait=not _would_block_a_loop())):
            killed, waited = threading.Event(), True
            with interrupted_by_a_kill(runtime.gate, conversation, killed.set):
                killed.wait(seconds)
        if waited:
            self._note_wait()

    async def await_turn(self) -> None:
        """A kill cancels this wait as it would the tool."""
        waited = False
        while seconds := self._until_turn(can_wait=_is_on_a_loop()):
            waited = True
            await asyncio.sleep(seconds)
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
            self._limit = Limit(given.calls, given.seconds, given.action) if given.calls else None
        if rules.guards.sanitise:
            self._sanitiser = Sanitiser(rules.detectors.hint.phrases)

    def _until_turn(self, can_wait: bool) -> float:
        """0 if the call may run now, and is counted."""
        limit, runtime, seconds = self._limit, self._call.runtime, 0.0
        if limit is None or runtime is None:
            return 0
        with shielded("counting a call against its rate limit"):
            seconds = runtime.windows.take(self._name, limit.calls, limit.seconds)
        if seconds:
            # Also before a wait: if that is cut off, the tool has not run.
            self._note(guards.RETRY_AFTER, seconds)
            if limit.action == "raise" or not can_wait:
                raise RateLimited(self._name, seconds)
        return min(seconds, _LONGEST_SLEEP_SECONDS)

    def _note_wait(self) -> None:
        self._note(guards.RETRY_AFTER, 0)
        self._note(guards.WAITED, time.monotonic() - self._began)

    def _note(self, key: str, number: float) -> None:
        if running := self._call.running_tool:
            running.span.set_attribute(key, number)


def _is_on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _would_block_a_loop() -> bool:
    # A notebook runs every cell on a loop, and means it to wait.
    return _is_on_a_loop() and "ipykernel" not in sys.modules
