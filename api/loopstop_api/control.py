"""The kill switch's routes. None of them touches ClickHouse."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Annotated, TypeVar

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from loopstop_api.push import Push
from loopstop_detection.matches import Match, Subject
from loopstop_detection.orders import Effect, Order
from loopstop_detection.presence import Acknowledgement
from loopstop_detection.text import printable
from loopstop_processor import audit
from loopstop_processor.order_book import OrderBook, OrderRecord
from loopstop_processor.pipeline import Pipeline

T = TypeVar("T")
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]

_TEN_YEARS = 10 * 365 * 86_400


class NewOrder(BaseModel):
    model_config = ConfigDict(extra="forbid")

    match: Match
    reason: Words
    author: Words = Field("api", description="Used only where the token has no name of its own.")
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

    def add_orders(path: str, effect: Effect, purpose: str) -> None:
        @router.post(path, description=f"{purpose}, until the order is released or expires.")
        async def give(body: NewOrder, request: Request) -> Order:
            match, author = body.match, request.state.holder.name or body.author
            if match.session:
                match = match.model_copy(update={"session": pipeline.locate(match.session)[0]})
            return await on_disk(
                lambda: orders.issue(match, body.reason, author, body.expires_in_seconds, effect=effect)
            )

        @router.get(path)
        async def standing() -> list[OrderRecord]:
            return await on_disk(
                lambda: orders.records(o.id for o in orders.standing() if o.effect == effect)
            )

        @router.get(f"{path}/{{order_id}}")
        async def one(order_id: str) -> OrderRecord:
            """An order, standing or not, with who has received it and who has stopped."""
            for record in await on_disk(lambda: orders.records([order_id])):
                if record.effect == effect:
                    return record
            raise HTTPException(404, f"there is no order '{printable(order_id, 80)}'")

        @router.delete(f"{path}/{{order_id}}")
        async def release(
            order_id: str, request: Request, author: Words = "api", reason: Words | None = None
        ) -> OrderRecord:
            record, name = await one(order_id), request.state.holder.name or author
            return await on_disk(lambda: orders.release(order_id, name, reason or "")) or record

    add_orders("/kills", "kill", "Stop whatever matches")
    add_orders("/exemptions", "exempt", "Let no detector or budget stop whatever matches")

    @router.get("/audit")
    async def audit_log(
        limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
        before: Annotated[int | None, Query(ge=1, lt=2**63, description="An entry's number.")] = None,
    ) -> list[audit.AuditEntry]:
        """Every order and release, the newest first."""
        return await on_disk(lambda: audit.read(orders.file, limit, before))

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
