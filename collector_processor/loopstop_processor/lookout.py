"""What routes ask about the work that is going on. One process knows it all, and a node has to ask."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from loopstop_detection.matches import Match, Subject
from loopstop_detection.orders import Order
from loopstop_processor import fleet, reach
from loopstop_processor.order_book import OrderBook, OrderRecord
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.roster import Roster


class Whereabouts(NamedTuple):
    session: str
    latest_run: str
    # That of its latest call, and when that was heard of.
    subject: Subject | None = None
    heard_at: float = 0


class Lookout:
    """What is not `async` may take a while, and is not for the event loop."""

    def __init__(self, pipeline: Pipeline, orders: OrderBook) -> None:
        self._pipeline, self._orders, self.roster = pipeline, orders, pipeline.roster

    async def located(self, match: Match) -> Match:
        """With the session's own id, if it names one of its traces."""
        return match.model_copy(update={"session": match.session and self._pipeline.locate(match.session)[0]})

    async def for_check(self, name: str) -> Whereabouts:
        return self.whereabouts(name)

    async def admits(self, order: Order, subject: Subject, may_be_trial: bool) -> bool:
        return self._pipeline.breakers.admits(order, subject, may_be_trial)

    def note_denial(self, session: str) -> None:
        """For any thread."""
        self.roster.note_denial(session)

    def whereabouts(self, name: str) -> Whereabouts:
        session, run = self._pipeline.locate(name)
        seen = self.roster.sightings(session)
        return (
            Whereabouts(session, run, seen[-1].subject, seen[-1].heard_at)
            if seen
            else Whereabouts(session, run)
        )

    def tensions(self, sessions: Sequence[str]) -> dict[str, float]:
        """Of those that are live."""
        return {one: tension for one in sessions if (tension := self._pipeline.tension(one)) is not None}

    def preview(self, match: Match) -> reach.Reach:
        return reach.preview(match, *self._scene(match, time.time()))

    def follow(self, order: OrderRecord) -> reach.Reach:
        return reach.follow(order, *self._scene(order.match, order.created_at.timestamp()))

    def note_outstanding(self, order: Order) -> None:
        """Raises Unavailable."""
        reach.note_outstanding(
            order.id, self._orders, *self._scene(order.match, order.created_at.timestamp())
        )

    def fleet(self) -> fleet.Fleet:
        return fleet.joined([fleet.survey(self._pipeline, self._orders)], self.roster)

    def _scene(self, match: Match, given_at: float) -> tuple[Roster, reach.Locate]:
        """At least all that such an order could reach."""
        return self.roster, self._pipeline.locate
