"""What an order would reach, and how much of that has really stopped."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal, NamedTuple, get_args

from pydantic import BaseModel, Field

from loopstop_detection.matches import Match, Subject
from loopstop_detection.orders import Order
from loopstop_processor.order_book import Acknowledged, OrderBook, OrderRecord, Outstanding
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.roster import Process, Roster, Sighting

# From the worst to the best. A session is in the worst state that any part of it is in.
State = Literal[
    "running", "not_stoppable", "unconfirmed", "working", "stopping", "waiting", "stopped", "ended"
]
Locate = Callable[[str], tuple[str, str]]

CONFIRMED = ("waiting", "stopped", "ended")
MOST_LISTED = 1000
# The time that processes get to answer. Work that has only just begun is known by that answer alone.
ANSWER_SECONDS = 1.0
# For how long a sender that says no more than its spans is taken to be at work.
SIGHTED_SECONDS = 120
# For how long a process that vanished without a word is taken to be alive.
MISSED_SECONDS = 300

_DETAILS: dict[State, str] = {
    "running": "it has started a call since the order",
    "not_stoppable": "it does not use Loopstop's library",
    "unconfirmed": "its process has not acknowledged the order",
    "working": "it is at work",
    "stopping": "its process holds the order, and it can start no call",
    "waiting": "it waits for an approval",
    "stopped": "it was refused",
    "ended": "it ended by itself",
}
_OUT_OF_TOUCH = "its process is out of touch, and may have died"
_WAITED = "it waited until the pause ended"
_OVER = "the order ended before it confirmed"


class Target(BaseModel):
    session: str
    state: State
    detail: str
    still_running: bool = Field(description="Whether a span has come that started after the order.")
    services: list[str]
    processes: list[str]


class Reach(BaseModel):
    sessions: int
    confirmed: int = Field(description="The sessions that are `waiting`, `stopped` or `ended`.")
    targets: list[Target] = Field(description=f"The worst first, and {MOST_LISTED:,} at most.")
    processes: int = Field(description="The processes that it concerns, idle ones included.")
    silent: list[str] = Field(description="Those that are connected, and have yet to acknowledge it.")
    out_of_touch: list[str] = Field(description="Those that vanished lately, and will get it if they return.")
    absent_nodes: list[str] = Field(description="The nodes of a cluster that have not answered.")
    early: bool = Field(
        description="Whether more may yet report: the server or the order is new, or a node is absent."
    )
    settled: bool = Field(
        description="Whether every session is confirmed, none is silent, and it is not early."
    )


class _Part(NamedTuple):
    """One process's part in one session."""

    session: str
    process: str
    service: str
    state: State
    detail: str = ""
    still_running: bool = False


def preview(match: Match, roster: Roster, locate: Locate) -> Reach:
    """For an order that has not been given."""
    order = Order(id="", match=match, reason="", author="", created_at=datetime.now(UTC))
    return _Survey(order, roster, locate).reach()


def follow(order: OrderRecord, roster: Roster, locate: Locate) -> Reach:
    # Who is at work now says nothing of an order that is over.
    present = roster if order.state == "standing" else Roster()
    return _Survey(order, present, locate).reach()


def note_outstanding(order_id: str, orders: OrderBook, roster: Roster, locate: Locate) -> None:
    """Keep who has not answered, or a restart would leave only those who have. Raises Unavailable."""
    if (order := orders.order(order_id)) and orders.stands(order):
        (record,) = orders.records([order_id])
        orders.note_outstanding(order_id, list(_Survey(record, roster, locate).outstanding()))


class _Survey:
    def __init__(self, order: Order, roster: Roster, locate: Locate) -> None:
        """An order that has been given comes as its record."""
        self._order, self._roster, self._locate = order, roster, locate
        record = order if isinstance(order, OrderRecord) else None
        heard, self._noted = (record.acknowledgements, record.outstanding) if record else ([], [])
        self._is_given, self._is_over = bool(record), bool(record and record.state != "standing")
        self._absence = _OVER if self._is_over else _OUT_OF_TOUCH
        self._now, self._given_at = time.time(), order.created_at.timestamp()
        self._processes = roster.processes()
        self._holders = {one.process for one in heard if not one.session}
        self._heard: dict[tuple[str, str], list[Acknowledged]] = defaultdict(list)
        for one in heard:
            self._heard[one.process, one.session].append(one)

    def reach(self) -> Reach:
        by_session: dict[str, list[_Part]] = defaultdict(list)
        for part in (*self._acknowledged(), *self._reported(), *self._sighted(), *self._remembered()):
            by_session[part.session].append(part)
        targets = sorted(map(_target, by_session.values()), key=lambda one: (_rank(one.state), one.session))
        confirmed = sum(target.state in CONFIRMED for target in targets)
        unheard = [one for one in self._unheard() if self._concerns(one)]
        in_touch = [one.name for one in unheard if one.is_in_touch(self._now)]
        silent = in_touch if self._is_given else []
        answered_at = self._given_at + ANSWER_SECONDS if self._is_given else 0
        is_new = not self._is_over and self._now < max(self._roster.whole_at, answered_at)
        early = is_new or bool(self._roster.absent_nodes)
        return Reach(
            sessions=len(targets),
            confirmed=confirmed,
            targets=targets[:MOST_LISTED],
            processes=len({process for process, _ in self._heard}.union(in_touch)),
            silent=silent[:MOST_LISTED],
            out_of_touch=[one.name for one in unheard if not one.is_in_touch(self._now)][:MOST_LISTED],
            absent_nodes=self._roster.absent_nodes,
            early=early,
            settled=confirmed == len(targets) and not silent and not early,
        )

    def outstanding(self) -> Iterator[Outstanding]:
        for part in (*self._reported(), *self._sighted()):
            state: Literal["not_stoppable", "unconfirmed"] = (
                "not_stoppable" if part.state == "not_stoppable" else "unconfirmed"
            )
            yield Outstanding(state=state, process=part.process, service=part.service, session=part.session)

    def _acknowledged(self) -> Iterator[_Part]:
        """What processes have said of the order."""
        for (name, session), heard in self._heard.items():
            if not session:
                continue
            part = _Part(session, name, heard[0].service, "stopping")
            said, process = {one.state for one in heard}, self._processes.get(name)
            if state := next((one for one in ("stopped", "ended", "waiting") if one in said), None):
                yield part._replace(
                    state=state, detail=_WAITED if state == "waiting" and self._is_over else ""
                )
            elif process and process.has_left:
                yield part._replace(state="ended")
            elif process is None or not process.is_in_touch(self._now):
                yield part._replace(state="unconfirmed", detail=self._absence)
            else:
                yield part

    def _remembered(self) -> Iterator[_Part]:
        """The work that did not answer in time, and of which nothing has been heard since."""
        for noted in self._noted:
            part = _Part(noted.session, noted.process, noted.service, noted.state)
            process = self._processes.get(noted.process)
            has_answered = noted.process in self._holders or (noted.process, noted.session) in self._heard
            if noted.state == "not_stoppable":
                yield part
            elif not has_answered and not (process and process.has_reported):
                yield part._replace(detail=self._absence)

    def _reported(self) -> Iterator[_Part]:
        """The work of the processes that have said nothing of it."""
        for process in self._unheard():
            right_of_way.give_way()
            for work in filter(self._order.reaches, process.work):
                if (process.name, work.session) in self._heard:
                    continue
                part = _Part(work.session, process.name, work.service, "unconfirmed")
                if not process.is_in_touch(self._now):
                    yield part._replace(detail=_OUT_OF_TOUCH)
                else:
                    yield part if self._is_given else part._replace(state="working")

    def _sighted(self) -> Iterator[_Part]:
        """What the spans show, whatever anyone has said."""
        for name in self._roster.sessions_heard_since(self._given_at - SIGHTED_SECONDS):
            right_of_way.give_way()
            session, latest_run = self._locate(name)
            if self._order.match.session not in (None, session):
                continue
            for seen in self._roster.sightings(name):
                subject = replace(seen.subject, session=session, run=seen.subject.run or latest_run)
                if self._order.reaches(subject) and (part := self._part_of(seen, subject)):
                    yield part

    def _part_of(self, seen: Sighting, subject: Subject) -> _Part | None:
        runs_on = self._is_given and self._started_since(seen, subject.session)
        part = _Part(subject.session, seen.process, subject.service, "running", still_running=runs_on)
        if not seen.has_library:
            told = ", and was told to stop when it asked" if seen.was_denied else ""
            detail = f"{_DETAILS['not_stoppable']}{told}{', and is still running' * runs_on}"
            return part._replace(state="not_stoppable", detail=detail)
        if runs_on:
            return part
        if seen.process not in self._processes and (seen.process, subject.session) not in self._heard:
            return part._replace(state="unconfirmed", detail="its process is not connected")
        return None

    def _started_since(self, seen: Sighting, session: str) -> bool:
        # A process's own word is on the same clock as its spans, so no skew can mislead.
        heard = [*self._heard.get((seen.process, session), ()), *self._heard.get((seen.process, ""), ())]
        since_ns = max((one.clock_ns for one in heard), default=0) or self._given_at * 1e9
        return seen.heard_at > self._given_at and seen.start_ns > since_ns

    def _unheard(self) -> Iterator[Process]:
        for process in self._processes.values():
            is_missed = process.heard_at > self._given_at - MISSED_SECONDS
            if process.name not in self._holders and not process.has_left and (process.streams or is_missed):
                yield process

    def _concerns(self, process: Process) -> bool:
        order, subject = self._order, process.subject
        fits = order.token in (None, subject.token) and order.match.fits_process(subject)
        return (fits and order.match.session is None) or any(map(order.reaches, process.work))


def _target(parts: list[_Part]) -> Target:
    worst = min(parts, key=lambda part: (_rank(part.state), not part.still_running))
    return Target(
        session=worst.session,
        state=worst.state,
        detail=worst.detail or _DETAILS[worst.state],
        still_running=any(part.still_running for part in parts),
        services=sorted({part.service for part in parts} - {""}),
        processes=sorted({part.process for part in parts} - {""}),
    )


def _rank(state: State) -> int:
    return get_args(State).index(state)
