"""The sessions that are running now, built from steps as they arrive, and from their pasts in the store."""

import heapq
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from loopstop_detection.findings import Action, Finding
from loopstop_detection.identity import SessionIndex
from loopstop_detection.matches import Subject
from loopstop_detection.ordering import Gap, ReorderBuffer
from loopstop_detection.policy import Policy
from loopstop_detection.session import Session
from loopstop_detection.step import CALLS, Step
from loopstop_processor.recall import Ask, Past, Recall
from loopstop_processor.recall.homecoming import Awaited, Homecomings, Resumed
from loopstop_processor.recall.past import key_of
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.roster import Roster
from loopstop_processor.seen import Seen
from loopstop_processor.spend_rate import SpendRate
from loopstop_processor.spending import Spending
from loopstop_processor.user_sessions import UserSessions

MAX_SESSIONS = 125_000
IDLE_SECONDS = 1800
# The others are packed. Doing and undoing that costs as much as ten steps, so it waits until room is needed.
SESSIONS_AT_HAND = 20_000
_PACKED_PER_PLACE = 5
# Of one session. Past this, they are judged without waiting any longer for others.
MAX_WAITING_STEPS = 10_000
_TRACES = 200_000
# Sessions that came together fall idle together, and freeing them all at once would hold up a kill.
_LEAVING_AT_ONCE = 200
_SOON_SECONDS = 0.005


@dataclass(slots=True)
class Found:
    session: str
    finding: Finding
    # The step that completed it.
    step: Step
    # Whether the agent asked to be watched and not stopped.
    observing: bool
    is_agents_own: bool = False

    def subject(self) -> Subject:
        step = self.step
        path = step.stamp.agent_path if step.stamp else (step.agent,)
        return Subject(self.session, "", path, step.service, step.user, token=step.token)


@dataclass(slots=True)
class _Live:
    session: str
    token: str
    engine: Session
    born_ms: int
    buffer: ReorderBuffer = field(default_factory=ReorderBuffer)
    heard_at: float = 0.0
    scheduled_for: float | None = None
    # No fewer than the steps in its buffer.
    waiting: int = 0
    awaited: Awaited | None = None
    resumed: Resumed | None = None


class LiveSessions:
    """For one thread, but for `locate`, `tension`, `used` and `counts`. The seconds in `now` only go up."""

    def __init__(
        self,
        policy: Policy,
        users: UserSessions | None = None,
        spending: Spending | None = None,
        recall: Recall | None = None,
    ) -> None:
        # Hears of each call once it is judged, with its session and run.
        self.on_call: Callable[[str, str, Step], None] = lambda *_: None
        # Hears the ids of findings that were acted on before their session left memory.
        self.on_record: Callable[[set[str]], None] = lambda _: None
        self.spend_rate = SpendRate()
        # Any thread may replace it. Each session takes it up at its next step.
        self.policy = policy
        self.counts = Counter(rebuilt=0, not_found=0, given_up=0, crowded_out=0)
        self._seen = Seen()
        self._users = users or UserSessions(Roster())
        self._spending = spending
        self._homecomings: Homecomings[_Live] = Homecomings(recall)
        self._index = SessionIndex(_TRACES, on_alias=self._merge)
        # The idlest first.
        self._sessions: OrderedDict[str, _Live] = OrderedDict()
        self._at_hand: OrderedDict[str, None] = OrderedDict()
        self._schedule: list[tuple[float, str]] = []
        self._new_aliases: list[tuple[str, str]] = []
        self._told: deque[Found] = deque()
        self._now = 0.0

    def __len__(self) -> int:
        return len(self._sessions)

    def add(self, step: Step, now: float, received_ms: int = 0) -> str:
        """Queue a step for judging, unless it is a copy. Returns its session's id as now known.

        `received_ms` is the time that the step will be stored with.
        """
        if not self._seen.first_time(key_of(step)):
            session_id = self._index.session_of(step)
            if self._homecomings and (known := self._sessions.get(session_id)) and known.awaited:
                self._homecomings.keep(known.awaited, [])
            return session_id
        self._now = now
        self._index.learn(step)
        session_id = self._index.session_of(step)
        key = self._key(session_id, step.token)
        if (live := self._sessions.get(key)) is None:
            live = self._sessions[key] = _Live(session_id, step.token, Session(self.policy), received_ms)
            self._seek_past(live, step.trace_id, is_named=bool(step.session))
            if len(self._sessions) > MAX_SESSIONS:
                self.counts["crowded_out"] += 1
                self._dismiss_idlest()
        self._sessions.move_to_end(key)
        live.heard_at = now
        live.buffer.add(step, now)
        live.waiting += 1
        if live.awaited:
            self._homecomings.keep(live.awaited, [step])
        if step.finding and step.stamp:
            if live.awaited:
                live.awaited.told.append(step)
            else:
                self._tell(live, step)
        self._reschedule(key, live)
        return session_id

    def judge(self, now: float) -> Iterator[Found]:
        """Judge every step that has waited long enough."""
        self._now = now
        for step in self._homecomings.open_ends():
            self._index.leave_open(step)
        for returning, past in self._homecomings.settled(now):
            self._welcome(returning, past)
        while self._told or (self._schedule and self._schedule[0][0] <= now):
            if self._told:
                yield self._told.popleft()
                continue
            due, key = heapq.heappop(self._schedule)
            live = self._sessions.get(key)
            if live is not None and live.scheduled_for == due:
                live.scheduled_for = None
                self._keep_at_hand(key)
                yield from self._judge_waiting(live, now)
                self._reschedule(key, live)
        self._homecomings.catch_up(now)
        for _ in range(_LEAVING_AT_ONCE):
            if not self._has_idle():
                break
            self._dismiss_idlest()

    def then_store(self, store: Callable[[], None]) -> None:
        """Call this to store the steps that were just added: at once, unless their pasts are being read."""
        self._homecomings.once_read(store, self._now)

    def close(self) -> None:
        self._homecomings.catch_up(math.inf)

    def next_due(self) -> float | None:
        due = self._schedule[0][0] if self._schedule else None
        if self._homecomings or self._has_idle():
            return min(self._now + _SOON_SECONDS, math.inf if due is None else due)
        return due

    def take_aliases(self) -> list[tuple[str, str]]:
        aliases, self._new_aliases = self._new_aliases, []
        return aliases

    def forget(self, names: set[str]) -> None:
        """Their data is being deleted. One that goes on begins afresh, and its aliases are made again."""
        for key in [key for key, live in self._sessions.items() if live.session in names]:
            if awaited := self._sessions.pop(key).awaited:
                self._homecomings.end(awaited)
        self._index.forget(names)
        # Rows that were put off must be in the store by the time it deletes.
        self._homecomings.catch_up(math.inf)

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

    def _judge_waiting(self, live: _Live, now: float) -> Iterator[Found]:
        if live.awaited:
            self._tell_held(live, live.awaited)
        live.engine.follow(self.policy)
        for item in live.buffer.take(math.inf if self._is_overfull(live) else now):
            right_of_way.give_way()
            if isinstance(item, Gap):
                live.engine.observe(item)
                continue
            findings = self._resume(live, live.resumed, item) if live.resumed else self._count(live, item)
            if live.awaited:
                live.awaited.counted.add(key_of(item))
                live.awaited.acted_on.update(finding.id for finding in findings)
            for finding in findings:
                yield Found(live.session, finding, item, bool(item.stamp and item.stamp.observing))

    def _count(self, live: _Live, step: Step) -> list[Finding]:
        """Show a step to its engine, and to all that counts across sessions."""
        engine, tokens = live.engine, live.engine.judge.usage.tokens
        findings = self._spending.observe(step, engine) if self._spending else engine.observe(step)
        findings += self._users.observe(live.session, step, engine)
        # By the engine's count, so that a second span of one call adds nothing.
        if engine.judge.usage.tokens > tokens:
            self.spend_rate.add(step, self.policy.prices)
        if step.kind in CALLS:
            self.on_call(live.session, step.stamp.run if step.stamp else engine.run, step)
        return findings

    def _resume(self, live: _Live, resumed: Resumed, step: Step) -> list[Finding]:
        if resumed.follows_a_hole(step):
            live.engine.observe(Gap())
        was_counted = resumed.strike_off(step)
        if resumed.is_over():
            live.resumed = None
        if was_counted:
            return [finding for finding in live.engine.observe(step) if finding.id not in resumed.acted_on]
        return self._count(live, step)

    def _tell(self, live: _Live, step: Step) -> None:
        """The agent has stopped itself, but only an order reaches what it started elsewhere."""
        assert step.finding
        assert step.stamp
        observing = self.policy.rules(step.service, step.agent).mode == "observe"
        # An agent that has paused itself is waiting for an order to be approved.
        observing &= step.finding.action is not Action.PAUSE
        self._told.append(Found(live.session, step.finding, step, observing or step.stamp.observing, True))

    def _tell_held(self, live: _Live, awaited: Awaited) -> None:
        while awaited.told:
            self._tell(live, awaited.told.pop(0))

    def _seek_past(self, live: _Live, trace: str = "", is_named: bool = False) -> None:
        ask = Ask(live.session, live.token, self.policy, live.born_ms, trace)
        if awaited := self._homecomings.expect(live, ask, is_named, self._now):
            self._take_over(awaited, live)
            live.awaited = awaited

    def _take_over(self, awaited: Awaited, live: _Live) -> None:
        """What this session has had so far is to be judged on top of the past that is awaited."""
        if live.awaited:
            self._homecomings.replace(live.awaited, awaited)
        else:
            self._homecomings.keep(awaited, live.buffer.waiting())
            awaited.is_broken |= bool(live.engine.run)

    def _welcome(self, live: _Live, past: Past | None) -> None:
        assert live.awaited
        awaited = live.awaited
        if past:
            self.on_record(past.on_record)
            self._seen.note(past.keys)
            # So that its change of name asks for nothing more.
            awaited.ask.session = past.session
            self._index.restore(live.session, past.session, past.is_named)
        if awaited.has_named_runs():
            past = None
        self.counts["given_up" if past is None else "rebuilt" if past.keys else "not_found"] += 1
        if live.awaited is not awaited:
            # It has turned out to be part of a session that is live already.
            return
        self._stop_awaiting(live)
        if past and past.keys and self._index.resolve(past.session) == live.session:
            live.engine, live.buffer, live.resumed = past.engine, past.buffer, Resumed.of(past, awaited)
            for step in (*past.tail, *(one for one in awaited.steps if key_of(one) not in past.keys)):
                live.buffer.add(step, self._now)
            live.waiting += len(past.tail)
        live.scheduled_for = None
        self._reschedule(self._key(live.session, live.token), live)

    def _keep_at_hand(self, key: str) -> None:
        self._at_hand[key] = None
        self._at_hand.move_to_end(key)
        packed = max(0, len(self._sessions) - len(self._at_hand))
        places = max(math.ceil(SESSIONS_AT_HAND / 4), SESSIONS_AT_HAND - packed // _PACKED_PER_PLACE)
        for _ in range(min(2, len(self._at_hand) - places)):
            idlest, _ = self._at_hand.popitem(last=False)
            if live := self._sessions.get(idlest):
                live.engine.pack()

    def _has_idle(self) -> bool:
        idlest = next(iter(self._sessions.values()), None)
        return idlest is not None and idlest.heard_at < self._now - IDLE_SECONDS

    def _dismiss_idlest(self) -> None:
        _, live = self._sessions.popitem(last=False)
        self._homecomings.note_absent(live.session)
        self._stop_awaiting(live)

    def _stop_awaiting(self, live: _Live) -> None:
        if live.awaited:
            self._homecomings.end(live.awaited)
            self._tell_held(live, live.awaited)
            live.awaited = None

    def _is_overfull(self, live: _Live) -> bool:
        # Counting is left until the steps that have come could be too many.
        if live.waiting > MAX_WAITING_STEPS:
            live.waiting = len(live.buffer.waiting())
        return live.waiting > MAX_WAITING_STEPS

    def _reschedule(self, key: str, live: _Live) -> None:
        if (due := live.buffer.next_due()) is None:
            live.waiting = 0
            return
        if live.waiting > MAX_WAITING_STEPS:
            due = self._now
        elif live.awaited:
            due = max(due, live.awaited.hold_until)
        if live.scheduled_for is None or due < live.scheduled_for:
            live.scheduled_for = due
            heapq.heappush(self._schedule, (due, key))

    def _merge(self, alias: str, session_id: str) -> None:
        self._new_aliases.append((alias, session_id))
        self._homecomings.note_alias(alias)
        if (old := self._sessions.pop(alias, None)) is None:
            return
        old.session, key = session_id, self._key(session_id, old.token)
        live = self._sessions.setdefault(key, old)
        self._sessions.move_to_end(key)
        if live is not old:
            if live.awaited:
                self._take_over(live.awaited, old)
            self._stop_awaiting(old)
            live.buffer.absorb(old.buffer)
            live.waiting += old.waiting
            # What was judged under the old name is missing from this session's memory.
            if old.engine.run:
                live.engine.observe(Gap())
        elif not live.awaited or live.awaited.ask.session != session_id:
            self._seek_past(live, alias)
        live.heard_at = max(live.heard_at, old.heard_at)
        live.scheduled_for = None
        self._reschedule(key, live)
