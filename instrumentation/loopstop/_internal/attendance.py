"""Telling the server what work goes on here, so that it can say whom an order reaches and who has stopped.

Spans cannot do that. They come when a call is over, and they wait behind everyone else's.
"""

import threading
import time
from collections.abc import Iterable, Sequence
from weakref import WeakSet

from loopstop._internal.errors import shielded
from loopstop._internal.link import Link
from loopstop._internal.work import Conversation, LocalSession, Scope
from loopstop_detection.matches import Subject
from loopstop_detection.orders import Order
from loopstop_detection.presence import MOST_WORK, Work
from loopstop_detection.recent import Recent

_REPORT_SECONDS = 1.0
# Repeating it shows that this process is alive, which an open connection does not.
_REPEAT_SECONDS = 20.0
# A reply's tool calls may never be answered, as when they only carry structured output.
_PLAIN_TOOL_NS = 60 * 10**9


class Attendance:
    def __init__(self, link: Link, lock: threading.RLock) -> None:
        self._link = link
        self._lock = lock
        self._scopes: WeakSet[Scope] = WeakSet()
        self._conversations: WeakSet[Conversation] = WeakSet()
        # By order and session: the work that an order reached, and that has not ended.
        self._reached: Recent[tuple[str, str], Order] = Recent(2 * MOST_WORK)
        # The same for work that has been refused a call, and is still in the middle of another.
        self._stopping: Recent[tuple[str, str], tuple[Order, LocalSession]] = Recent(2 * MOST_WORK)
        self._due = threading.Event()
        self._closed = False
        self._told: tuple[int, int | None, list[Subject]] | None = None
        self._told_at = 0.0
        self._thread = threading.Thread(target=self._run, name="loopstop presence", daemon=True)
        self._thread.start()

    def note(self, work: Scope | Conversation) -> None:
        with self._lock:
            if isinstance(work, Scope):
                self._scopes.add(work)
                if work.running:
                    work.running.conversation.session.calls.add(work)
            else:
                self._conversations.add(work)
                work.session.calls.add(work)

    def note_refusal(self, order: Order, session: LocalSession) -> None:
        """One branch's refusal confirms no stop while another that the order reaches is in a call."""
        with self._lock:
            if (order.id, session.id) in self._stopping or self._is_in_a_call(order, session):
                self._stopping[order.id, session.id] = order, session
            else:
                self._link.acknowledge(order, "stopped", session.id)

    def confirm(self, orders: Sequence[Order]) -> None:
        """Acknowledge orders that are now in force, and name the work that each has reached."""
        link, by_session = self._link, dict[str | None, list[Subject]]()
        with self._lock:
            for subject in self._at_work():
                for key in (None, subject.session):
                    by_session.setdefault(key, []).append(subject)
            for order in orders:
                reached = [one for one in by_session.get(order.match.session, ()) if order.reaches(one)]
                if order.effect in ("kill", "pause"):
                    for session in {subject.session for subject in reached}:
                        self._reached[order.id, session] = order
                        link.acknowledge(order, "received", session)
                # This comes last: the server takes it to mean that the list above is whole.
                if reached or link.is_concerned(order):
                    link.acknowledge(order, "received")

    def greet(self) -> None:
        """Report at once if the connection is new, since the server may have restarted."""
        if self._told is None or self._told[0] != self._link.feed.connections:
            self._due.set()

    def close(self, deadline: float) -> None:
        self._closed = True
        self._due.set()
        self._thread.join(max(0, deadline - time.monotonic()))

    def _run(self) -> None:
        leaving = False
        while not leaving:
            self._due.wait(_REPORT_SECONDS)
            self._due.clear()
            leaving = self._closed
            with shielded("reporting to the server"):
                self._report(leaving)

    def _report(self, leaving: bool) -> None:
        with self._lock:
            self._note_stops(leaving)
            self._note_ends([] if leaving else self._at_work(patient=True))
            subjects = [] if leaving else self._at_work()
        feed = self._link.feed
        is_stale = bool(subjects) and time.monotonic() - self._told_at > _REPEAT_SECONDS
        telling = feed.connections, self._link.policy_version(), subjects
        is_due = feed.connected and (leaving or is_stale or telling != self._told)
        if is_due and self._link.present([_as_work(subject) for subject in subjects[:MOST_WORK]], leaving):
            self._told, self._told_at = telling, time.monotonic()

    def _note_stops(self, leaving: bool) -> None:
        for key, (order, session) in list(self._stopping.items()):
            if leaving or not self._is_in_a_call(order, session):
                del self._stopping[key]
                self._link.acknowledge(order, "stopped", session.id)
            elif not self._link.feed.stands(order):
                del self._stopping[key]

    def _is_in_a_call(self, order: Order, session: LocalSession) -> bool:
        process = self._link.subject()
        return any(
            order.reaches(one.subject(process))
            for one in list(session.calls)
            if (one.is_at_work() if isinstance(one, Scope) else one.is_asking and not one.is_refused)
        )

    def _note_ends(self, subjects: Iterable[Subject]) -> None:
        if not self._reached:
            return
        by_session = dict[str, list[Subject]]()
        for subject in subjects:
            by_session.setdefault(subject.session, []).append(subject)
        for (order_id, session), order in list(self._reached.items()):
            stands = self._link.feed.stands(order)
            if not stands or not any(map(order.reaches, by_session.get(session, ()))):
                del self._reached[order_id, session]
                if stands:
                    self._link.acknowledge(order, "ended", session)

    def _at_work(self, patient: bool = False) -> list[Subject]:
        """With `patient`, a plain tool is taken to be running however long ago it was asked for."""
        process, now = self._link.subject(), time.time_ns()
        subjects = []
        for scope in list(self._scopes):
            latest = scope.conversations[-1] if scope.conversations else None
            if not scope.is_at_work():
                self._scopes.discard(scope)
            elif scope.running or not (latest and latest.is_refused):
                subjects.append(latest.subject(process) if latest else scope.subject(process))
        for one in list(self._conversations):
            # A thread may outlast the block that lent it its session.
            is_lent = one.loan is not None and one.loan.scope is one.scope
            is_over = one.scope is not None and not is_lent and not one.scope.is_at_work()
            in_tools = not one.is_refused and not is_over and bool(+one.awaited)
            if one.is_asking or (in_tools and (patient or now - one.replied_ns < _PLAIN_TOOL_NS)):
                subjects.append(one.subject(process))
            elif not in_tools:
                self._conversations.discard(one)
        each_once = {(one.session, one.run, one.agent_path): one for one in subjects}
        return [each_once[key] for key in sorted(each_once)]


def _as_work(subject: Subject) -> Work:
    return Work(
        session=subject.session,
        run=subject.run,
        agent_path=subject.agent_path,
        user=subject.user,
        callers=subject.callers,
    )
