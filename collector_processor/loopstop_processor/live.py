"""The sessions that are running now, rebuilt from steps as they arrive."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from loopstop_detection.findings import Finding
from loopstop_detection.identity import SessionIndex
from loopstop_detection.matches import Subject
from loopstop_detection.ordering import Gap, ReorderBuffer
from loopstop_detection.policy import Policy
from loopstop_detection.recent import Recent
from loopstop_detection.session import Session
from loopstop_detection.step import CALLS, Step
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.roster import Roster
from loopstop_processor.spend_rate import SpendRate
from loopstop_processor.spending import Spending
from loopstop_processor.user_sessions import UserSessions

MAX_SESSIONS = 50_000
IDLE_SECONDS = 1800
_TRACES = 200_000
_SPANS_PER_GENERATION = 500_000


@dataclass(slots=True)
class Found:
    session: str
    finding: Finding
    # The step that completed it.
    step: Step
    # Whether the agent asked to be watched and not stopped.
    observing: bool

    def subject(self) -> Subject:
        step = self.step
        path = step.stamp.agent_path if step.stamp else (step.agent,)
        return Subject(self.session, "", path, step.service, step.user, token=step.token)


@dataclass(slots=True)
class _Live:
    session: str
    token: str
    engine: Session
    buffer: ReorderBuffer = field(default_factory=ReorderBuffer)
    heard_at: float = 0.0
    scheduled_for: float | None = None


class _Seen:
    """Remembers the latest spans, forgetting half of them at a time."""

    def __init__(self) -> None:
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def first_time(self, step: Step) -> bool:
        key = hash((step.trace_id, step.span_id))
        if key in self._newer or key in self._older:
            return False
        if len(self._newer) >= _SPANS_PER_GENERATION:
            self._newer, self._older = set(), self._newer
        self._newer.add(key)
        return True


class LiveSessions:
    """For one thread, but for `locate`, `tension` and `used`. `now` counts seconds and never goes back."""

    def __init__(
        self, policy: Policy, roster: Roster | None = None, spending: Spending | None = None
    ) -> None:
        # Hears of each call once it is judged, with its session and run.
        self.on_call: Callable[[str, str, Step], None] = lambda *_: None
        self.spend_rate = SpendRate()
        # Any thread may replace it. Each session takes it up at its next step.
        self.policy = policy
        self._seen = _Seen()
        self._users = UserSessions(roster or Roster())
        self._spending = spending
        self._index = SessionIndex(_TRACES, on_alias=self._merge)
        self._sessions: Recent[str, _Live] = Recent(MAX_SESSIONS)
        self._schedule: list[tuple[float, str]] = []
        self._new_aliases: list[tuple[str, str]] = []

    def __len__(self) -> int:
        return len(self._sessions)

    def add(self, step: Step, now: float) -> str:
        """Queue a step for judging, unless it is a copy. Returns its session's id as now known."""
        if not self._seen.first_time(step):
            return self._index.session_of(step)
        self._index.learn(step)
        session_id = self._index.session_of(step)
        key = self._key(session_id, step.token)
        live = self._sessions.get(key) or _Live(session_id, step.token, Session(self.policy))
        self._sessions[key] = live
        live.heard_at = now
        live.buffer.add(step, now)
        self._reschedule(key, live)
        return session_id

    def judge(self, now: float) -> Iterator[Found]:
        """Judge every step that has waited long enough."""
        while self._schedule and self._schedule[0][0] <= now:
            due, key = heapq.heappop(self._schedule)
            live = self._sessions.get(key)
            if live is None or live.scheduled_for != due:
                continue
            session_id, live.scheduled_for = live.session, None
            live.engine.follow(self.policy)
            for item in live.buffer.take(now):
                tokens = live.engine.judge.usage.tokens
                right_of_way.give_way()
                findings = (
                    self._spending.observe(item, live.engine) if self._spending else live.engine.observe(item)
                )
                if isinstance(item, Step):
                    findings += self._users.observe(session_id, item, live.engine)
                    # By the engine's count, so that a second span of one call adds nothing.
                    if live.engine.judge.usage.tokens > tokens:
                        self.spend_rate.add(item, self.policy.prices)
                    if item.kind in CALLS:
                        self.on_call(session_id, item.stamp.run if item.stamp else live.engine.run, item)
                    observing = bool(item.stamp and item.stamp.observing)
                    yield from (Found(session_id, finding, item, observing) for finding in findings)
            self._reschedule(key, live)
        while self._sessions and next(iter(self._sessions.values())).heard_at < now - IDLE_SECONDS:
            self._sessions.popitem(last=False)

    def next_due(self) -> float | None:
        return self._schedule[0][0] if self._schedule else None

    def take_aliases(self) -> list[tuple[str, str]]:
        aliases, self._new_aliases = self._new_aliases, []
        return aliases

    def locate(self, name: str) -> tuple[str, str]:
        """The session that this id or alias stands for, and its latest run if it is live."""
        session_id = self._index.peek(name)
        live = self._sessions.get(session_id)
        return session_id, live.engine.run if live else ""

    def tension(self, session_id: str) -> float | None:
        live = self._sessions.get(session_id)
        return live.engine.judge.tension if live else None

    def used(self, session_id: str) -> tuple[int, int]:
        """Its steps and its tokens so far."""
        if (live := self._sessions.get(session_id)) is None:
            return 0, 0
        usage = live.engine.judge.usage
        return usage.steps + usage.tool_calls + usage.handoffs, usage.tokens

    def _key(self, session_id: str, token: str) -> str:
        """Each token's spans are judged apart, or one could use up the budgets of another's session."""
        first, apart = self._sessions.get(session_id), f"{session_id}\0{token}"
        return apart if (first and first.token != token) or apart in self._sessions else session_id

    def _reschedule(self, key: str, live: _Live) -> None:
        due = live.buffer.next_due()
        if due is not None and (live.scheduled_for is None or due < live.scheduled_for):
            live.scheduled_for = due
            heapq.heappush(self._schedule, (due, key))

    def _merge(self, alias: str, session_id: str) -> None:
        self._new_aliases.append((alias, session_id))
        if (old := self._sessions.pop(alias, None)) is None:
            return
        old.session, key = session_id, self._key(session_id, old.token)
        live = self._sessions[key] = self._sessions.get(key) or old
        if live is not old:
            live.buffer.absorb(old.buffer)
            # What was judged under the old name is missing from this session's memory.
            if old.engine.run:
                live.engine.observe(Gap())
        live.heard_at = max(live.heard_at, old.heard_at)
        live.scheduled_for = None
        self._reschedule(key, live)
