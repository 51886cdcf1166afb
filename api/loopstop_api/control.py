"""The routes by which operators give, follow and lift orders. None of them touches ClickHouse."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Annotated, TypeVar

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from loopstop_api.attribute_pairs import Pairs, as_attributes
from loopstop_api.problems import UNKNOWN
from loopstop_detection.matches import Match
from loopstop_detection.orders import Effect, Order
from loopstop_detection.rules import AfterPause, Pause
from loopstop_detection.text import printable
from loopstop_processor import audit, reach
from loopstop_processor.errors import Unavailable
from loopstop_processor.lookout import Lookout
from loopstop_processor.order_book import OrderBook, OrderRecord

logger = logging.getLogger("loopstop.orders")

T = TypeVar("T")
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]

_TEN_YEARS = 10 * 365 * 86_400


class _Given(BaseModel):
    model_config = ConfigDict(extra="forbid")

    match: Match = Field(examples=[{"service": "billing", "resource": {"service.version": "1.4.2"}}])
    reason: Words
    author: Words = Field("api", description="Used only where the token has no name of its own.")


class NewOrder(_Given):
    expires_in_seconds: float | None = Field(None, gt=0, le=_TEN_YEARS)


class NewPause(_Given):
    seconds: float = Field(Pause().seconds, gt=0, le=_TEN_YEARS, description="How long it waits.")
    then: AfterPause = Field(Pause().then, description="What happens if nobody has approved by then.")


class Lifting(BaseModel):
    author: Words = Field("api", description="Used only where the token has no name of its own.")
    reason: Words | None = None


class Whom(BaseModel):
    model_config = ConfigDict(extra="forbid")

    session: str | None = None
    agent: str | None = None
    service: str | None = None
    user: str | None = None
    resource: Pairs = Field(default_factory=list)
    all: bool = False

    def as_match(self) -> Match:
        try:
            return Match.model_validate(dict(self) | {"resource": as_attributes(self.resource) or None})
        except ValidationError as error:
            faults = [{**fault, "loc": ("query", *fault["loc"])} for fault in error.errors()]
            raise RequestValidationError(faults) from None


def routes(orders: OrderBook, lookout: Lookout, threads: Executor) -> APIRouter:
    """`threads` only give and lift orders, so that no number of readers can take every thread from that."""
    router = APIRouter(prefix="/api/v1", tags=["orders"])
    following: set[asyncio.Task[None]] = set()

    async def urgently(work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def give(
        body: _Given, request: Request, effect: Effect, seconds: float | None, waits: float | None = None
    ) -> Order:
        match, author = await lookout.located(body.match), request.state.holder.name or body.author
        order = await urgently(
            lambda: orders.issue(match, body.reason, author, seconds, effect=effect, waits_seconds=waits)
        )
        if effect != "exempt":
            following.add(task := asyncio.create_task(note_outstanding(order)))
            task.add_done_callback(following.discard)
        return order

    async def note_outstanding(order: Order) -> None:
        await asyncio.sleep(reach.ANSWER_SECONDS)
        try:
            await asyncio.to_thread(lookout.note_outstanding, order)
        except Unavailable as error:
            logger.error("Who has yet to confirm order %s could not be saved: %s", order.id, error)

    def find(order_id: str, effect: Effect | None = None) -> OrderRecord:
        for record in orders.records([order_id] if orders.order(order_id) else []):
            if effect in (None, record.effect):
                return record
        raise HTTPException(404, f"there is no order '{printable(order_id, 80)}'")

    async def lift(order_id: str, effect: Effect | None, request: Request, how: Lifting) -> OrderRecord:
        def work() -> OrderRecord:
            if (order := orders.order(order_id)) and effect in (None, order.effect):
                orders.release(order_id, request.state.holder.name or how.author, how.reason or "")
            return find(order_id, effect)

        return await urgently(work)

    @router.post("/kills")
    async def kill(body: NewOrder, request: Request) -> Order:
        """Stop whatever matches, until the order is released or expires."""
        return await give(body, request, "kill", body.expires_in_seconds)

    @router.post("/exemptions")
    async def exempt(body: NewOrder, request: Request) -> Order:
        """Let no detector, budget or breaker stop whatever matches, until this is released or expires."""
        return await give(body, request, "exempt", body.expires_in_seconds)

    @router.post("/pauses")
    async def pause(body: NewPause, request: Request) -> Order:
        """Hold whatever matches at its next call, until this is approved or its time is up."""
        lasts = body.seconds if body.then == "resume" else None
        return await give(body, request, "pause", lasts, body.seconds)

    @router.post("/pauses/{order_id}/approval", responses=UNKNOWN)
    async def approve(order_id: str, request: Request, how: Annotated[Lifting, Query()]) -> OrderRecord:
        """Let the work go on. After the time-out, this lifts the kill that the pause has become."""
        return await lift(order_id, "pause", request, how)

    def add_collection(name: str, effect: Effect | None) -> None:
        @router.get(f"/{name}", name=f"list_{name}")
        async def standing() -> list[OrderRecord]:
            """Those that stand."""
            ids = [order.id for order in orders.standing() if effect in (None, order.effect)]
            return await asyncio.to_thread(orders.records, ids)

        @router.get(f"/{name}/{{order_id}}", name=f"one_of_{name}", responses=UNKNOWN)
        async def one(order_id: str) -> OrderRecord:
            """An order, standing or not, with its acknowledgements."""
            return await asyncio.to_thread(find, order_id, effect)

        @router.delete(f"/{name}/{{order_id}}", name=f"release_one_of_{name}", responses=UNKNOWN)
        async def release(order_id: str, request: Request, how: Annotated[Lifting, Query()]) -> OrderRecord:
            """Lift an order. Doing so again changes nothing."""
            return await lift(order_id, effect, request, how)

    add_collection("orders", None)
    add_collection("kills", "kill")
    add_collection("exemptions", "exempt")

    @router.get("/reach")
    async def dry_run(whom: Annotated[Whom, Query()]) -> reach.Reach:
        """What an order with this match would reach now. It changes nothing."""
        return await asyncio.to_thread(lookout.preview, await lookout.located(whom.as_match()))

    @router.get("/orders/{order_id}/reach", responses=UNKNOWN)
    async def follow(order_id: str) -> reach.Reach:
        """The sessions that a kill or a pause has reached, and whether each has stopped."""
        return await asyncio.to_thread(lambda: lookout.follow(find(order_id)))

    @router.get("/audit")
    async def audit_log(
        limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
        before: Annotated[int | None, Query(ge=1, lt=2**63, description="An entry's number.")] = None,
    ) -> list[audit.AuditEntry]:
        """Every order, release, approval and change of policy, the newest first."""
        return await asyncio.to_thread(audit.read, orders.file, limit, before)

    return router
