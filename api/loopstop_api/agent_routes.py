"""The routes by which agents hear of orders, and answer. None of them touches ClickHouse."""

from collections.abc import AsyncIterator
from concurrent.futures import Executor
from contextlib import aclosing, nullcontext
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from loopstop_api.acknowledgements import Acknowledgements
from loopstop_api.attribute_pairs import Pairs, as_attributes
from loopstop_api.problems import Responses
from loopstop_api.push import Push
from loopstop_detection.matches import Subject
from loopstop_detection.orders import Order
from loopstop_detection.presence import Acknowledgement, Presence
from loopstop_processor.lookout import Lookout
from loopstop_processor.order_book import OrderBook

_ASK_AGAIN_SECONDS = 1
_EVENTS: Responses = {200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}}


class Question(BaseModel):
    # A misspelled parameter must not be answered with "go on".
    model_config = ConfigDict(extra="forbid")

    session: str = ""
    agent: str = ""
    service: str = ""
    user: str = ""
    resource: Pairs = Field(default_factory=list)
    run: str = Field("", description="By default, the session's latest.")


class Permission(BaseModel):
    allow: bool
    reason: str | None = None
    order: str | None = None
    retry_after: float | None = Field(None, description="If it is paused: seconds until it should ask again.")


def routes(orders: OrderBook, lookout: Lookout, push: Push, threads: Executor) -> APIRouter:
    router, roster = APIRouter(prefix="/api/v1", tags=["agents"]), lookout.roster
    acknowledgements = Acknowledgements(orders, threads)

    async def subject_of(asked: Question, request: Request) -> Subject:
        session_id, latest_run, seen, _ = await lookout.for_check(asked.session)
        known = seen or Subject()
        is_elsewhere = asked.service not in ("", known.service)
        return Subject(
            session_id,
            asked.run or latest_run,
            (asked.agent,) if asked.agent else (),
            asked.service or known.service,
            asked.user or known.user,
            {**({} if is_elsewhere else known.resource), **as_attributes(asked.resource)},
            token=request.state.holder.agent_name or known.token,
        )

    async def holds(order: Order, subject: Subject, request: Request) -> bool:
        may_be_trial = request.state.holder.role != "viewer"
        return order.effect == "pause" or not await lookout.admits(order, subject, may_be_trial)

    @router.get("/check")
    async def check(asked: Annotated[Question, Query()], request: Request) -> Permission:
        """Whether this work may go on. Service, user and resource are by default those of its spans."""
        subject = await subject_of(asked, request)
        for order in (*orders.reaching(replace(subject, session=asked.session)), *orders.reaching(subject)):
            if request.state.holder.role != "viewer":
                lookout.note_denial(subject.session)
            return Permission(allow=False, reason=order.reason, order=order.id)
        for order in orders.holding(subject):
            if await holds(order, subject, request):
                retry_after = _ASK_AGAIN_SECONDS if order.effect == "pause" else None
                return Permission(allow=False, reason=order.reason, order=order.id, retry_after=retry_after)
        return Permission(allow=True)

    @router.get("/push", response_class=StreamingResponse, responses=_EVENTS)
    async def push_orders(
        request: Request,
        process: Annotated[str, Query(max_length=500, description="As in its presence.")] = "",
        pulse: Annotated[
            bool, Query(description="A comment each second, while orders reach this node.")
        ] = False,
    ) -> StreamingResponse:
        """Server-sent events: `standing` with every order, then `order` and `release` as they happen."""

        async def events() -> AsyncIterator[bytes]:
            with roster.connected(process) if process else nullcontext():
                async with aclosing(push.events(request.state.connection, pulse)) as stream:
                    async for event in stream:
                        yield event

        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        headers["Loopstop-Token"] = request.state.holder.agent_name
        if orders.journal.is_cut_off():
            headers["Loopstop-Cut-Off"] = "true"
        return StreamingResponse(events(), media_type="text/event-stream", headers=headers)

    @router.post("/presence", status_code=204)
    async def report_presence(body: Presence, request: Request) -> None:
        """All the work that is going on in one process."""
        roster.note_presence(body, request.state.holder.agent_name)

    @router.post("/acknowledgements", status_code=204)
    async def acknowledge(body: list[Acknowledgement]) -> None:
        """Those of an unknown order are passed over."""
        await acknowledgements.record(body)

    return router
