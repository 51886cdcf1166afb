"""Routes that read sessions from the store."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from starlette.convertors import PathConvertor, register_url_convertor

from loopstop_api.problems import UNKNOWN
from loopstop_detection.text import printable
from loopstop_processor.order_book import OrderBook
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.reports import StoredReport, stored_report
from loopstop_processor.store.reader import Reader, SessionSummary


class _AnyText(PathConvertor):
    """A session's id may hold a slash, or even a newline."""

    regex = r"[\s\S]+"


register_url_convertor("any_text", _AnyText())


def routes(reader: Reader, orders: OrderBook, pipeline: Pipeline) -> APIRouter:
    router = APIRouter(prefix="/api/v1", tags=["sessions"])

    @router.get("/sessions")
    def latest_sessions(limit: Annotated[int, Query(ge=1, le=100_000)] = 50) -> list[SessionSummary]:
        """The sessions last heard from."""
        summaries = reader.latest(limit)
        for summary in summaries:
            summary.tension = pipeline.tension(summary.session_id)
        return summaries

    @router.get("/sessions/{session_id:any_text}", responses=UNKNOWN)
    def session_report(session_id: str) -> StoredReport:
        """The report on a session, found by its id or by the id of one of its traces."""
        report = stored_report(session_id, reader, orders, pipeline.policy)
        if report is None:
            raise HTTPException(404, f"there is no session '{printable(session_id, 80)}'")
        return report

    return router
