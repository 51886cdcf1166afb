"""The lookout of a cluster. What spans tell is known only to the node that judges them, so all are asked."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from loopstop_detection.matches import Match, Subject, as_word
from loopstop_detection.orders import Order
from loopstop_processor import fleet, reach
from loopstop_processor.cluster.breakers import Trials
from loopstop_processor.cluster.leases import Leases
from loopstop_processor.cluster.packing import pack, unpack
from loopstop_processor.cluster.roster import SharedRoster
from loopstop_processor.cluster.wire import Wire
from loopstop_processor.lookout import Lookout, Whereabouts
from loopstop_processor.order_book import OrderBook
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.roster import Process, Roster, Sighting

Q = TypeVar("Q")
A = TypeVar("A")

# An agent waits a second for `check`, which may have to ask twice.
_QUICK_SECONDS = 0.4
_SLOW_SECONDS = 3.0
_TRACE_ID = re.compile(r"[0-9a-f]{32}")


class _Question(Generic[Q, A]):
    """One that is quick is answered on the connection's loop, and any other on a thread."""

    def __init__(
        self, wire: Wire, topic: str, asked: type[Q], told: type[A], answer: Callable[[Q], A], is_quick: bool
    ) -> None:
        self._wire, self._topic, self._asked, self._told = wire, topic, asked, told
        self._seconds = _QUICK_SECONDS if is_quick else _SLOW_SECONDS

        def work(question: bytes) -> bytes:
            return pack(told, answer(unpack(asked, question)))

        async def answerer(question: bytes) -> bytes:
            return work(question) if is_quick else await asyncio.to_thread(work, question)

        wire.answer(topic, answerer)

    def ask(self, question: Q, nodes: Collection[str]) -> dict[str, A]:
        asking = self._wire.ask(self._topic, pack(self._asked, question), nodes, self._seconds)
        return self._read(self._wire.connection.spawn(asking).result())

    async def ask_async(self, question: Q, nodes: Collection[str]) -> dict[str, A]:
        asking = self._wire.ask(self._topic, pack(self._asked, question), nodes, self._seconds)
        return self._read(await asyncio.wrap_future(self._wire.connection.spawn(asking)))

    def _read(self, answers: dict[str, bytes]) -> dict[str, A]:
        return {node: unpack(self._told, answer) for node, answer in answers.items()}


@dataclass(frozen=True)
class _View:
    sightings: list[Sighting]
    # A node that has just started does not know of those that were lost before.
    absent: dict[str, str]


class _Scene(Roster):
    """The roster as one question found it."""

    def __init__(self, roster: Roster, sightings: list[Sighting], absent: Collection[str]) -> None:
        super().__init__()
        self._roster, self.whole_at, self.absent_nodes = roster, roster.whole_at, sorted(absent)
        self._by_session = defaultdict[str, list[Sighting]](list)
        for seen in sightings:
            self._by_session[seen.subject.session].append(seen)

    def processes(self) -> dict[str, Process]:
        return self._roster.processes()

    def sightings(self, session: str) -> list[Sighting]:
        return self._by_session[session]

    def sessions_heard_since(self, since: float) -> list[str]:
        return list(self._by_session)


class SharedLookout(Lookout):
    def __init__(
        self,
        pipeline: Pipeline,
        orders: OrderBook,
        roster: SharedRoster,
        wire: Wire,
        leases: Leases,
        trials: Trials,
    ) -> None:
        """Raises CannotStart."""
        super().__init__(pipeline, orders)
        self._shared, self._wire, self._leases, self._trials = roster, wire, leases, trials
        self._where = _Question(wire, "where", str, Whereabouts, self._own_whereabouts, True)
        self._tense = _Question(wire, "tensions", list[str], dict[str, float], super().tensions, True)
        self._view = _Question(wire, "view", tuple[Match, float], _View, self._own_view, False)
        self._survey = _Question(
            wire, "fleet", bool, fleet.Survey, lambda _: fleet.survey(pipeline, orders), False
        )
        wire.listen("denial", lambda _, __, session: roster.note_denial(unpack(str, session)))

    async def located(self, match: Match) -> Match:
        # Only a trace's id can stand for another, so most orders wait for no question.
        if match.session and _TRACE_ID.fullmatch(match.session):
            return match.model_copy(update={"session": (await self._find(match.session)).session})
        return match

    async def for_check(self, name: str) -> Whereabouts:
        return await self._find(name) if name and self._orders.has_standing() else Whereabouts(name, "")

    async def admits(self, order: Order, subject: Subject, may_be_trial: bool) -> bool:
        breakers = self._pipeline.breakers
        if may_be_trial and subject.session and not breakers.admits(order, subject, False):
            await self._trials.apply_for(order, subject.session)
        return breakers.admits(order, subject, False)

    def note_denial(self, session: str) -> None:
        self._wire.tell("denial", pack(str, session))

    def whereabouts(self, name: str) -> Whereabouts:
        return self._wire.connection.spawn(self._find(name)).result()

    def tensions(self, sessions: Sequence[str]) -> dict[str, float]:
        answers = self._tense.ask(list(sessions), self._shared.present())
        return {session: tension for answer in answers.values() for session, tension in answer.items()}

    def fleet(self) -> fleet.Fleet:
        return fleet.joined(list(self._survey.ask(True, self._shared.present()).values()), self.roster)

    async def _find(self, name: str) -> Whereabouts:
        for _ in range(2):
            answers = (await self._where.ask_async(name, self._shared.present())).values()
            found = max(answers, key=lambda one: (one.session != name, one.heard_at, one.latest_run))
            # The node that knows what a trace stands for need not be the one that judges that session.
            if found.session == name or found.subject:
                break
            name = found.session
        return found

    def _scene(self, match: Match, given_at: float) -> tuple[Roster, reach.Locate]:
        asked = self._shared.present()
        views = self._view.ask((match, given_at - reach.SIGHTED_SECONDS), asked)
        names = {node: node for node in self._leases.members()} | asked
        absent = {node: name for node, name in names.items() if node not in views}
        for view in views.values():
            absent |= view.absent
        sightings = [seen for view in views.values() for seen in view.sightings]
        return _Scene(self.roster, sightings, absent.values()), lambda session: (session, "")

    def _own_whereabouts(self, name: str) -> Whereabouts:
        found = super().whereabouts(name)
        return found._replace(subject=found.subject and _in_words(found.subject, found.subject.resource))

    def _own_view(self, question: tuple[Match, float]) -> _View:
        (match, since), sightings = question, []
        for name in self.roster.sessions_heard_since(since):
            right_of_way.give_way()
            session, latest_run = self._pipeline.locate(name)
            for seen in self.roster.sightings(name) if match.session in (None, session) else ():
                subject = replace(seen.subject, session=session, run=seen.subject.run or latest_run)
                if match.fits(subject):
                    sightings.append(replace(seen, subject=_in_words(subject, match.resource or ())))
        return _View(sightings, self._shared.absent())


def _in_words(subject: Subject, keys: Collection[str]) -> Subject:
    """With these of its resource's attributes, as a match compares them."""
    return replace(
        subject, resource={key: as_word(subject.resource[key]) for key in keys if key in subject.resource}
    )
