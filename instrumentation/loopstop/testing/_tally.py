"""Counting all that this process's agents do, in any session, and ending one that nothing else stops."""

from typing import Self

from loopstop._internal import journal, lifecycle
from loopstop._internal.belonging import current_scope
from loopstop._internal.errors import AgentKilled, kill_for
from loopstop._internal.work import Conversation, LocalSession
from loopstop_detection.detectors.base import Detection
from loopstop_detection.findings import Action
from loopstop_detection.step import Step
from loopstop_detection.usage import Usage

# Far enough past a limit to tell "too late" from "never".
_TIMES_THE_CALLS = 4
_TIMES_THE_DOLLARS = 4


class Tally:
    def __init__(self, calls: int, dollars: float | None) -> None:
        self.usage = Usage(lifecycle.runtime().settings.policy.prices)
        self.kill: AgentKilled | None = None
        self.cut_off_because = ""
        self._most_calls = _TIMES_THE_CALLS * max(calls, 5)
        self._most_dollars = None if dollars is None else _TIMES_THE_DOLLARS * max(dollars, 0.5)
        self._sessions: dict[str, LocalSession] = {}

    def __enter__(self) -> Self:
        journal.watchers.append(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        journal.watchers.remove(self._note)

    @property
    def calls(self) -> int:
        return max(self.usage.tool_calls + self.usage.handoffs, self.usage.steps - 1)

    def expect_work_here(self) -> None:
        """So that an agent whose very first step outlasts the test is cut off too."""
        runtime = lifecycle.runtime()
        with runtime.lock:
            session = runtime.conversations.begin(current_scope.get()).session
            self._sessions[session.id] = session
            if self.cut_off_because:
                self.cut_off(self.cut_off_because)

    def cut_off(self, because: str) -> None:
        """The latch holds in observe mode too."""
        self.cut_off_because = self.cut_off_because or because
        runtime = lifecycle.runtime()
        detection = Detection("the test cut it off", [], "assert_stopped", whole_session=True)
        with runtime.lock:
            for session in self._sessions.values():
                session.latch(
                    session.engine.judge.finding(detection, Action.KILL, "", runtime.settings.policy)
                )
        runtime.gate.reconsider()

    def _note(self, conversation: Conversation, step: Step) -> None:
        session = self._sessions[conversation.session.id] = conversation.session
        if not self.usage.steps:
            # The agent may have called `init()` itself, with prices.
            self.usage.spend = Usage(lifecycle.runtime().settings.policy.prices).spend
        self.usage.add(step)
        stop = step.stop
        if stop and (stop.finding or stop.order) and not self.kill and not self.cut_off_because:
            finding = session.kill_on(stop.run)
            kind = kill_for(finding) if finding else AgentKilled
            self.kill = kind(stop.reason, session_id=session.id, finding=finding)
        if self.cut_off_because or self.calls >= self._most_calls:
            self.cut_off("it showed no sign of ending")
        elif self._most_dollars is not None and self.usage.spend.total() > self._most_dollars:
            self.cut_off(f"it had spent ${self.usage.spend.total():.4g}")
