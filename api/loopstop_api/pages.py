"""The dashboard's routes. Pages only read: its script gives and lifts orders through the API."""

import asyncio
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib import resources
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, ConfigDict, Field

from loopstop_api.access import FOR_PROGRAMS
from loopstop_api.bulletin import Bulletin
from loopstop_api.control import Whom
from loopstop_api.html import HEADERS, page
from loopstop_dashboards import folds
from loopstop_dashboards.report import stand_alone
from loopstop_detection.matches import Subject
from loopstop_detection.orders import Order
from loopstop_processor import audit, reach
from loopstop_processor.errors import Unavailable
from loopstop_processor.history import History, SessionQuery
from loopstop_processor.history.shapes import LONGEST_FILTER, Cursor
from loopstop_processor.lookout import Lookout
from loopstop_processor.order_book import OrderBook

Since = Literal["", "1h", "24h", "7d", "30d"]

_SECONDS: dict[Since, float | None] = {"": None, "1h": 3600, "24h": 86_400, "7d": 604_800, "30d": 2_592_000}
_ROWS = 50
_FINDINGS = 6
# Following an order takes a look at the whole fleet.
_FOLLOWED = 10


class SessionFilters(BaseModel):
    """As they are in the page's address, where a form leaves empty ones too."""

    model_config = ConfigDict(str_max_length=LONGEST_FILTER)

    q: str = ""
    service: str = ""
    user: str = ""
    verdict: Literal["", "ok", "warn", "pause", "kill"] = ""
    detector: str = ""
    fingerprint: str = ""
    since: Since = ""
    before: Cursor = ""


class LoopFilters(BaseModel):
    service: str = Field("", max_length=LONGEST_FILTER)
    since: Since = "7d"


def static_files() -> StaticFiles:
    return StaticFiles(directory=str(resources.files("loopstop_dashboards").joinpath("static")))


def wrong_address(orders: OrderBook, request: Request, status: int, cause: str) -> Response | None:
    """A page for a person who mistyped an address. Programs, and those not signed in, get none."""
    is_page = request.method == "GET" and not request.url.path.startswith(FOR_PROGRAMS)
    is_browser = "text/html" in request.headers.get("accept", "")
    if not (is_page and is_browser and hasattr(request.state, "holder")):
        return None
    return _framed(orders, request, "trouble.html", status, heading="There is no such page", cause=cause)


def routes(orders: OrderBook, lookout: Lookout, history: History, bulletin: Bulletin) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    framed = partial(_framed, orders)

    def or_trouble(request: Request, make: Callable[[], Response]) -> Response:
        """The frame, with its kill switch, is there whatever has failed."""
        try:
            return make()
        except Unavailable as error:
            heading = "This cannot be read just now"
            return framed(request, "trouble.html", 503, heading=heading, cause=str(error), is_outage=True)

    def is_empty() -> bool:
        try:
            return history.is_empty()
        except Unavailable:
            return False

    def progress_of(order: Order) -> reach.Reach | None:
        records = orders.records([order.id]) if order.effect in ("kill", "pause") else []
        return lookout.follow(records[0]) if records else None

    # These three stay off the threads that a slow store can take.

    @router.get("/")
    async def fleet_page(request: Request) -> Response:
        def make() -> Response:
            now, hour_ago = lookout.fleet(), datetime.now(UTC) - timedelta(hours=1)
            findings = [
                one for one in reversed(bulletin.after(0)) if one.type in ("finding", "stop", "pause")
            ]
            return framed(
                request,
                "fleet.html",
                fleet=now,
                findings=findings[:_FINDINGS],
                stops=sum(one.type == "stop" and one.at > hour_ago for one in findings),
                is_new=not now.live and not now.connected and is_empty(),
                url=bulletin.url,
            )

        return await asyncio.to_thread(make)

    @router.get("/orders")
    async def orders_page(
        request: Request, before: Annotated[int | None, Query(ge=1, lt=2**63)] = None
    ) -> Response:
        def make() -> Response:
            ranked = sorted(orders.standing(), key=_urgency)
            progress = {order.id: progress_of(order) for order in ranked[:_FOLLOWED]}
            entries = audit.read(orders.file, _ROWS + 1, before)
            older = entries[_ROWS - 1].number if len(entries) > _ROWS else None
            values = {"ranked": ranked[: 2 * _ROWS], "progress": progress, "entries": entries[:_ROWS]}
            return framed(request, "orders.html", 200, **values, older=older, before=before)

        return await asyncio.to_thread(or_trouble, request, make)

    @router.get("/order")
    async def order_page(request: Request, order_id: Annotated[str, Query(alias="id")]) -> Response:
        def make() -> Response:
            for record in orders.records([order_id] if orders.order(order_id) else []):
                return framed(request, "order.html", order=record, reach=progress_of(record))
            return framed(request, "trouble.html", 404, heading="There is no such order", cause=order_id)

        return await asyncio.to_thread(or_trouble, request, make)

    @router.get("/reach")
    async def preview(whom: Annotated[Whom, Query()]) -> Response:
        found = await asyncio.to_thread(lookout.preview, await lookout.located(whom.as_match()))
        return page("preview.html", reach=found)

    @router.get("/sessions")
    def sessions_page(request: Request, filters: Annotated[SessionFilters, Query()]) -> Response:
        def make() -> Response:
            asked = filters.model_dump(exclude={"since"})
            found = history.sessions(
                SessionQuery(**asked, since_seconds=_SECONDS[filters.since], limit=_ROWS)
            )
            given = filters.model_dump(exclude_defaults=True, exclude={"before"})
            return framed(
                request, "sessions.html", found=found, filters=filters, given=given, url=bulletin.url
            )

        return or_trouble(request, make)

    @router.get("/loops")
    def loops_page(request: Request, filters: Annotated[LoopFilters, Query()]) -> Response:
        def make() -> Response:
            groups = history.loops(_SECONDS[filters.since], filters.service)
            return framed(request, "loops.html", groups=groups, filters=filters)

        return or_trouble(request, make)

    @router.get("/session")
    def session_page(request: Request, name: Annotated[str, Query(alias="id", min_length=1)]) -> Response:
        def make() -> Response:
            outline = history.outline(name)
            session = outline.report.session_id if outline else name
            subject = lookout.whereabouts(session).subject or Subject(session)
            own = {one.id: one for one in (*orders.reaching(subject), *orders.holding(subject))}
            own |= {one.id: one for one in orders.standing() if one.match.session == session}
            values = {"outline": outline, "session": session, "own_orders": list(own.values())}
            return framed(request, "session.html", 200 if outline else 404, **values)

        return or_trouble(request, make)

    @router.get("/session/fold")
    def fold(
        name: Annotated[str, Query(alias="id")], step: int, start: Annotated[int, Query(ge=1)] = 1
    ) -> Response:
        found = history.post_mortem(name)
        # The rows of a running session may have been drawn anew since the page was.
        for stretch in found.timeline if found else ():
            if found and step in stretch.numbers:
                opened = folds.of(stretch, found.steps, start, _ROWS)
                return page("fold.html", stretch=stretch, fold=opened, session=name, step=step)
        return Response("There is no such step.", 404, HEADERS, "text/plain")

    @router.get("/session/report")
    def report(name: Annotated[str, Query(alias="id")]) -> Response:
        if (found := history.post_mortem(name)) is None:
            return Response("There is no such session.", 404, HEADERS, "text/plain")
        file_name = re.sub(r"[^A-Za-z0-9_-]+", "-", name)[:80]
        headers = HEADERS | {"Content-Disposition": f'attachment; filename="post-mortem-{file_name}.html"'}
        return HTMLResponse(stand_alone([found]), headers=headers)

    return router


def _framed(
    orders: OrderBook, request: Request, template: str, status: int = 200, **values: object
) -> Response:
    now, standing = datetime.now(UTC), orders.standing()[::-1]
    frame = {"holder": request.state.holder, "signed_in": request.state.signed_in, "path": request.url.path}
    return page(template, status, **frame, standing=standing, now=now, **values)


def _urgency(order: Order) -> tuple[bool, bool, float]:
    return order.effect != "pause", bool(order.finding), -order.created_at.timestamp()
