"""The kill switch's routes. None of them touches ClickHouse."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Annotated, TypeVar

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from loopstop_api.push import Push
from loopstop_detection.orders import Acknowledgement, Match, Order, Subject
from loopstop_detection.text import printable
from loopstop_processor.order_book import OrderBook, OrderRecord
from loopstop_processor.pipeline import Pipeline

T = TypeVar("T")
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]

_TEN_YEARS = 10 * 365 * 86_400


class Kill(BaseModel):
    model_config = ConfigDict(extra="forbid")

    match: Match
    reason: Words
    author: Words = "api"
    expires_in_seconds: float | None = Field(None, gt=0, le=_TEN_YEARS)


class Question(BaseModel):
    # A misspelled parameter must not be answered with "go on".
    model_config = ConfigDict(extra="forbid")

    session: str = ""
    agent: str = ""
    service: str = ""
    user: str = ""
    run: str = ""


class Permission(BaseModel):
    allow: bool
    reason: str | None = None
    order: str | None = None


def routes(orders: OrderBook, pipeline: Pipeline, push: Push, threads: Executor) -> APIRouter:
    """`threads` serves these routes alone, so that slow queries cannot take every thread from them."""
    router = APIRouter(prefix="/api/v1", tags=["control"])

    async def on_disk(work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    @router.post("/kills")
    async def kill(body: Kill) -> Order:
        """Stop whatever matches, until the order is released or expires."""
        match = body.match
        if match.session:
            match = match.model_copy(update={"session": pipeline.locate(match.session)[0]})
        return await on_disk(lambda: orders.issue(match, body.reason, body.author, body.expires_in_seconds))

    @router.get("/kills")
    async def standing_orders() -> list[OrderRecord]:
        return await on_disk(lambda: orders.records(order.id for order in orders.standing()))

    @router.get("/kills/{order_id}")
    async def one_order(order_id: str) -> OrderRecord:
        """An order, standing or not, with who has received it and who has stopped."""
        return _found(order_id, next(iter(await on_disk(lambda: orders.records([order_id]))), None))

    @router.delete("/kills/{order_id}")
    async def release(order_id: str, author: Words = "api") -> OrderRecord:
        return _found(order_id, await on_disk(lambda: orders.release(order_id, author)))

    @router.get("/check")
    async def check(asked: Annotated[Question, Query()]) -> Permission:
        """Whether this work may go on. With no `run`, the session's latest is meant."""
        session_id, latest_run = pipeline.locate(asked.session)
        for name in (asked.session, session_id):
            subject = Subject(name, asked.run or latest_run, (asked.agent,), asked.service, asked.user)
            for order in orders.reaching(subject):
                return Permission(allow=False, reason=order.reason, order=order.id)
        return Permission(allow=True)

    @router.get("/push", response_class=StreamingResponse)
    async def push_orders() -> StreamingResponse:
        """Server-sent events: `standing` with every order, then `order` and `release` as they happen."""
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(push.events(), media_type="text/event-stream", headers=headers)

    @router.post("/acknowledgements", status_code=204)
    async def acknowledge(body: list[Acknowledgement]) -> None:
        await on_disk(lambda: orders.acknowledge(body))

    return router


def _found(order_id: str, record: OrderRecord | None) -> OrderRecord:
    if record is None:
        raise HTTPException(404, f"there is no order '{printable(order_id, 80)}'")
    return record
