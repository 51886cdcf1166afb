"""The shape of an order, and what a set of them means for some work."""

from datetime import datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from loopstop_detection.findings import Finding
from loopstop_detection.matches import Match, Subject
from loopstop_detection.rules import Pause
from loopstop_detection.text import digest

# Long enough to reach an agent that is in a slow call, or has to reconnect first.
DETECTOR_ORDER_SECONDS = 3600

# An agent passes over an order whose effect it does not know.
Effect = Literal["kill", "pause", "block", "exempt"]


class Order(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    effect: Effect = Field(
        "kill",
        description="A pause waits for an approval. A block is an open circuit breaker, and refuses only new "
        "sessions. An exemption lifts every order that has a `detector`.",
    )
    match: Match
    reason: str
    author: str
    created_at: AwareDatetime
    expires_at: AwareDatetime | None = None
    waits_until: AwareDatetime | None = Field(
        None, description="When a pause turns into a kill, or a breaker lets a trial through."
    )
    detector: str | None = Field(None, description="What made Loopstop give it. An operator's has none.")
    finding: str | None = Field(None, description="The finding that led to it.")
    runs: tuple[str, ...] = Field((), description="If any are named, the order reaches these runs only.")
    token: str | None = Field(None, description="If named, it reaches the holders of this token only.")

    def stands(self, now: datetime) -> bool:
        return self.expires_at is None or now < self.expires_at

    def waits(self, now: datetime) -> bool:
        return self.waits_until is not None and now < self.waits_until

    def kills(self, now: datetime) -> bool:
        return self.effect == "kill" or (self.effect == "pause" and not self.waits(now))

    def reaches(self, subject: Subject) -> bool:
        if self.token not in (None, subject.token):
            return False
        if self.effect == "block":
            return (self.match.service, self.match.agent or "") == (subject.service, subject.agent)
        return self.match.fits(subject) and (not self.runs or not subject.run or subject.run in self.runs)


def pause_for(session: str, finding: Finding, token: str, now: datetime) -> Order:
    """Agent and server each make this order, under one id, so that one approval lifts both.

    It holds the whole session, since each item of a fan-out may be a run of its own.
    """
    terms = finding.pause or Pause()
    waits_until = now + timedelta(seconds=terms.seconds)
    return Order(
        id=f"{digest(session, finding.id, token):016x}",
        effect="pause",
        match=Match(session=session),
        reason=finding.message,
        author=f"detector:{finding.detector}",
        created_at=now,
        expires_at=waits_until + timedelta(seconds=DETECTOR_ORDER_SECONDS if terms.then == "kill" else 0),
        waits_until=waits_until,
        detector=finding.detector,
        finding=finding.id,
        token=token or None,
    )


class StandingOrders:
    """A set of orders that stays quick to ask when thousands of them each name one session."""

    def __init__(self) -> None:
        self._by_id: dict[str, Order] = {}
        self._by_session: dict[str | None, dict[str, Order]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def __contains__(self, order_id: str) -> bool:
        return order_id in self._by_id

    def add(self, order: Order) -> None:
        self._by_id[order.id] = order
        self._by_session.setdefault(order.match.session, {})[order.id] = order

    def remove(self, order_id: str) -> None:
        if order := self._by_id.pop(order_id, None):
            del self._by_session[order.match.session][order_id]
            if not self._by_session[order.match.session]:
                del self._by_session[order.match.session]

    def current(self, now: datetime) -> list[Order]:
        """The orders that stand. Those that have expired are dropped."""
        for order in [order for order in self._by_id.values() if not order.stands(now)]:
            self.remove(order.id)
        return list(self._by_id.values())

    def reaching(self, subject: Subject, now: datetime) -> list[Order]:
        """The kills that hold for this work."""
        return [order for order in self._in_force(subject, now) if order.kills(now)]

    def holding(self, subject: Subject, now: datetime) -> list[Order]:
        """The pauses and open breakers that hold for this work."""
        return [order for order in self._in_force(subject, now) if not order.kills(now)]

    def spares(self, subject: Subject, now: datetime) -> bool:
        return any(order.effect == "exempt" for order in self._all_reaching(subject, now))

    def _in_force(self, subject: Subject, now: datetime) -> list[Order]:
        orders = self._all_reaching(subject, now)
        if any(order.effect == "exempt" for order in orders):
            return [order for order in orders if order.effect != "exempt" and order.detector is None]
        return orders

    def _all_reaching(self, subject: Subject, now: datetime) -> list[Order]:
        return [
            order
            for session in (None, subject.session)
            for order in self._by_session.get(session, {}).values()
            if order.stands(now) and order.reaches(subject)
        ]
