"""The fleet as it is now. It is all from memory, so it needs no ClickHouse."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from loopstop_detection.matches import Subject, as_word
from loopstop_processor.order_book import OrderBook
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.roster import Process, Roster
from loopstop_processor.spend_rate import Rate

LIVE_SECONDS = 300
# For how long a sender that reports no work is taken to be at it.
_WORKING_SECONDS = 30
_MOST_SESSIONS = 50

State = Literal["working", "idle", "paused", "kill ordered"]


@dataclass(frozen=True)
class LiveSession:
    id: str
    state: State
    service: str
    agent: str
    user: str
    tension: float
    steps: int
    tokens: int
    quiet_seconds: float | None
    has_library: bool


@dataclass(frozen=True)
class Connected:
    service: str
    version: str
    processes: int
    at_work: int


@dataclass(frozen=True)
class Fleet:
    # Those at work first, and among them the tensest.
    sessions: list[LiveSession]
    live: int
    working: int
    connected: list[Connected]
    spend: Rate


@dataclass(frozen=True)
class Survey:
    """What one pipeline can tell."""

    # Each live session, and whether it is at work.
    working: dict[str, bool]
    foremost: list[LiveSession]
    spend: Rate


def joined(surveys: Sequence[Survey], roster: Roster) -> Fleet:
    working: dict[str, bool] = {}
    for survey in surveys:
        working |= {
            session: works or working.get(session, False) for session, works in survey.working.items()
        }
    # Whoever has heard from a session last knows it best.
    rows = sorted((row for one in surveys for row in one.foremost), key=_staleness, reverse=True)
    ranked = sorted(
        {row.id: row for row in rows}.values(), key=lambda row: (not working[row.id], -row.tension, row.id)
    )
    rates = [survey.spend for survey in surveys]
    spend = Rate(
        sum(rate.tokens_a_minute for rate in rates),
        sum(rate.dollars_a_minute for rate in rates),
        any(rate.has_unpriced for rate in rates),
        list(map(sum, zip(*(rate.slots for rate in rates), strict=True))),
    )
    processes = [one for one in roster.processes().values() if one.is_in_touch(time.time())]
    return Fleet(ranked[:_MOST_SESSIONS], len(working), sum(working.values()), _connected(processes), spend)


def survey(pipeline: Pipeline, orders: OrderBook) -> Survey:
    now, roster = time.time(), pipeline.roster
    processes = [one for one in roster.processes().values() if one.is_in_touch(now)]
    reported = {work.session: work for process in processes for work in process.work}
    sighted = {
        pipeline.locate(name)[0]: name for name in reversed(roster.sessions_heard_since(now - LIVE_SECONDS))
    }

    def is_working(session: str) -> bool:
        seen = roster.sightings(sighted.get(session, session))
        return session in reported or any(
            not one.has_library and now - one.heard_at < _WORKING_SECONDS for one in seen
        )

    def row(session: str) -> LiveSession:
        seen = roster.sightings(sighted.get(session, session))
        subject = reported.get(session) or (seen[-1].subject if seen else Subject())
        subject = replace(subject, session=session, run=subject.run or pipeline.locate(session)[1])
        is_paused = any(order.effect == "pause" for order in orders.holding(subject))
        otherwise: State = "working" if working[session] else "idle"
        return LiveSession(
            session,
            "kill ordered" if orders.reaching(subject) else "paused" if is_paused else otherwise,
            *(subject.service, subject.agent, subject.user, pipeline.tension(session) or 0),
            *pipeline.used(session),
            quiet_seconds=now - seen[-1].heard_at if seen else None,
            has_library=session in reported or all(one.has_library for one in seen),
        )

    working = {session: is_working(session) for session in (*reported, *sighted)}
    ranked = sorted(
        working, key=lambda session: (not working[session], -(pipeline.tension(session) or 0), session)
    )
    return Survey(working, list(map(row, ranked[:_MOST_SESSIONS])), pipeline.spend_rate.read())


def _staleness(row: LiveSession) -> float:
    return math.inf if row.quiet_seconds is None else row.quiet_seconds


def _connected(processes: list[Process]) -> list[Connected]:
    counts, at_work = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for process in processes:
        key = process.subject.service, as_word(process.subject.resource.get("service.version", ""))
        counts[key] += 1
        at_work[key] += len(process.sessions)
    return [Connected(*key, counts[key], at_work[key]) for key in sorted(counts)]
