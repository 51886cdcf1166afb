"""The live sessions of one worker: those of the partitions that it holds, and no others."""

from collections.abc import Iterator
from typing import NamedTuple

from loopstop_detection.findings import Finding
from loopstop_detection.recent import Recent
from loopstop_detection.session import Session
from loopstop_detection.step import CALLS, Step
from loopstop_processor.cluster.parcels import Move
from loopstop_processor.cluster.partitions import Partitions
from loopstop_processor.live import MAX_SESSIONS, Found, LiveSessions, _Live
from loopstop_processor.recall import Past
from loopstop_processor.recall.homecoming import Resumed
from loopstop_processor.recall.past import key_of
from loopstop_processor.store.rows import now_ms

# The steps that have moved here were stored by another machine's clock.
_SKEW_MS = 5000
_MOST_UNJUDGED = 200


class Departure(NamedTuple):
    partition: int
    token: str
    move: Move


class HeldSessions(LiveSessions):
    """A session moves by way of the store: it is dropped here, and its holder is told to read it."""

    def divide(self, partitions: Partitions) -> None:
        """To be called first."""
        self.held: set[int] = set()
        self._partitions = partitions
        # Of those that have no id.
        self._homes: Recent[str, int] = Recent(2 * MAX_SESSIONS)
        self._strangers: set[str] = set()
        self._departures: list[Departure] = []
        self._unjudged: Recent[str, set[int]] = Recent(MAX_SESSIONS)
        # By session and detector: when the step of its latest finding ended.
        self._found_until: Recent[tuple[str, str], int] = Recent(MAX_SESSIONS)

    def named(self, step: Step) -> str:
        """The id of its session, if one is known."""
        session = self._index.session_of(step)
        return session if step.session or self._index.is_named(session) else ""

    def name(self, trace: str, session: str) -> None:
        self._index.restore(trace, session, is_explicit=True)

    def note_home(self, session: str, partition: int) -> None:
        self._homes[session] = partition

    def note_passing(self, step: Step) -> None:
        """It is judged elsewhere, but the request that continues it may come here."""
        self._index.leave_open(step)

    def receive(self, move: Move, token: str, partition: int, now: float, is_all_stored: bool) -> None:
        """`is_all_stored` says that the store has every step which has been judged here."""
        self._now = now
        self._index.restore(move.session, move.session, move.is_named)
        session = self._index.resolve(move.session)
        self.note_home(session, partition)
        key = self._key(session, token)
        live = self._sessions.get(key)
        if live is None or live.awaited or move.is_news:
            self._unjudged[key] = self._unjudged.get(key, set()) | {hash(tuple(ids)) for ids in move.unjudged}
        if live is None:
            live = self._sessions[key] = _Live(session, token, Session(self.policy), 0, heard_at=now)
        elif not move.is_news:
            return
        live.born_ms = now_ms() + _SKEW_MS
        self._homecomings.note_absent(session)
        self._seek_past(live)
        if live.awaited and is_all_stored:
            live.awaited.is_broken = False
        live.scheduled_for = None
        self._reschedule(key, live)

    def give_up(self, partitions: set[int], unstored: list[int], is_orderly: bool) -> None:
        self.held -= partitions
        # Should they come back here, they are no copies.
        self._seen.forget(unstored)
        for key, live in list(self._sessions.items()):
            if (home := self._home(live.session)) in partitions:
                move = self._send_off(key, is_news=False)
                if is_orderly and move.unjudged:
                    self._departures.append(Departure(home, live.token, move))

    def judge(self, now: float) -> Iterator[Found]:
        for found in super().judge(now):
            self._found_until[found.session, found.finding.detector] = found.step.end_ns
            yield found
        while self._strangers:
            key = self._strangers.pop()
            if (live := self._sessions.get(key)) and self._is_foreign(live.session):
                move = self._send_off(key, is_news=True)
                if move.unjudged or live.engine.run:
                    self._departures.append(Departure(self._home(live.session), live.token, move))

    def take_departures(self) -> list[Departure]:
        departures, self._departures = self._departures, []
        return departures

    def _reschedule(self, key: str, live: _Live) -> None:
        if self._is_foreign(live.session):
            live.scheduled_for = None
            self._strangers.add(key)
        else:
            super()._reschedule(key, live)

    def _welcome(self, live: _Live, past: Past | None) -> None:
        awaited = live.awaited
        super()._welcome(live, past)
        unjudged = self._unjudged.pop(self._key(live.session, live.token), None)
        if unjudged is not None and awaited and live.resumed:
            # They were in the store, but have yet to be counted against budgets per hour and day.
            live.resumed.counted -= (unjudged | set(map(key_of, awaited.steps))) - awaited.counted

    def _resume(self, live: _Live, resumed: Resumed, step: Step) -> list[Finding]:
        """With the steps that have moved here, a loop that is known already would be found again, sooner."""
        was_judged = key_of(step) in resumed.counted
        return [
            finding
            for finding in super()._resume(live, resumed, step)
            if not was_judged or self._found_until.get((live.session, finding.detector), 0) < step.end_ns
        ]

    def _home(self, session: str) -> int:
        own = self._partitions.of(session)
        return own if self._index.is_named(session) else self._homes.get(session, own)

    def _is_foreign(self, session: str) -> bool:
        return self._partitions.of(session) not in self.held and self._index.is_named(session)

    def _send_off(self, key: str, is_news: bool) -> Move:
        live = self._sessions.pop(key)
        self._homecomings.note_absent(live.session)
        self._stop_awaiting(live)
        counted = live.resumed.counted if live.resumed else ()
        waiting = [one for one in live.buffer.waiting() if one.kind in CALLS and key_of(one) not in counted]
        ids = [(step.trace_id, step.span_id) for step in waiting[-_MOST_UNJUDGED:]]
        return Move(live.session, self._index.is_named(live.session), is_news, ids)
