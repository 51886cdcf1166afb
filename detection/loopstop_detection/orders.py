"""The shape of a kill order, and whom it reaches."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StringConstraints, model_validator

Name = Annotated[str, StringConstraints(min_length=1)]
# An agent passes over an order whose effect it does not know.
Effect = Literal["kill", "exempt"]


@dataclass(slots=True, frozen=True)
class Subject:
    """Work that asks whether it may go on. What is not known is empty."""

    session: str = ""
    run: str = ""
    agent_path: tuple[str, ...] = ()
    service: str = ""
    user: str = ""


class Match(BaseModel):
    """Every field that is given must fit."""

    # A field that is misspelled, or that this version does not know, must never widen an order.
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    session: Name | None = None
    agent: Name | None = Field(None, description="Also reaches the agents that this one has started.")
    service: Name | None = None
    user: Name | None = None
    all: bool = False

    @model_validator(mode="after")
    def _says_whom(self) -> Self:
        narrowed = any((self.session, self.agent, self.service, self.user))
        if not narrowed and not self.all:
            raise ValueError("the match is empty: give session, agent, service or user, or all: true")
        if narrowed and self.all:
            raise ValueError("all: true cannot be combined with session, agent, service or user")
        return self

    def fits(self, subject: Subject) -> bool:
        return (
            self.session in (None, subject.session)
            and self.service in (None, subject.service)
            and self.user in (None, subject.user)
            and (self.agent is None or self.agent in subject.agent_path)
        )


class Order(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    effect: Effect = Field("kill", description="An exemption lifts what detectors and budgets order.")
    match: Match
    reason: str
    author: str
    created_at: AwareDatetime
    expires_at: AwareDatetime | None = None
    finding: str | None = Field(None, description="The finding that led to it. An operator's order has none.")
    detector: str | None = Field(None, description="The detector that made that finding.")
    runs: tuple[str, ...] = Field((), description="If any are named, the order reaches these runs only.")

    def stands(self, now: datetime) -> bool:
        return self.expires_at is None or now < self.expires_at

    def reaches(self, subject: Subject) -> bool:
        return self.match.fits(subject) and (not self.runs or not subject.run or subject.run in self.runs)


class Acknowledgement(BaseModel):
    """`received` says that a process holds the order. Only `stopped` says that work was refused."""

    model_config = ConfigDict(frozen=True)

    order: Name
    state: Literal["received", "stopped"]
    process: Name
    # Any constraint makes pydantic refuse a lone surrogate, which SQLite cannot store.
    service: str = Field("", min_length=0)
    session: str = Field("", min_length=0)


class StandingOrders:
    """A set of orders that stays quick to ask when thousands of them each name one session."""

    def __init__(self) -> None:
        self._by_id: dict[str, Order] = {}
        self._by_session: dict[str | None, dict[str, Order]] = {}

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
        orders = self._all_reaching(subject, now)
        spared = any(order.effect == "exempt" for order in orders)
        return [order for order in orders if order.effect == "kill" and not (spared and order.finding)]

    def spares(self, subject: Subject, now: datetime) -> bool:
        return any(order.effect == "exempt" for order in self._all_reaching(subject, now))

    def _all_reaching(self, subject: Subject, now: datetime) -> list[Order]:
        return [
            order
            for session in (None, subject.session)
            for order in self._by_session.get(session, {}).values()
            if order.stands(now) and order.reaches(subject)
        ]
