"""Routes that read sessions from the store."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from starlette.convertors import PathConvertor, register_url_convertor

from loopstop_api.problems import UNKNOWN
from loopstop_detection.postmortem.shapes import PostMortem
from loopstop_detection.text import printable
from loopstop_processor.history import History, LoopGroup, SessionQuery, SessionSummary
from loopstop_processor.history.postmortems import as_lines
from loopstop_processor.history.shapes import LONGEST_FILTER
from loopstop_processor.order_book import OrderBook
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.reports import StoredReport, stored_report
from loopstop_processor.store.reader import Reader


class _AnyText(PathConvertor):
    """A session's id may hold a slash, or even a newline."""

    regex = r"[\s\S]+"


register_url_convertor("any_text", _AnyText())


def routes(reader: Reader, history: History, orders: OrderBook, pipeline: Pipeline) -> APIRouter:
    router = APIRouter(prefix="/api/v1", tags=["sessions"])

    @router.get("/sessions")
    def latest_sessions(query: Annotated[SessionQuery, Query()]) -> list[SessionSummary]:
        """The sessions that meet every filter, the one last heard from first."""
        return history.sessions(query).sessions

    @router.get("/sessions/{session_id:any_text}", responses=UNKNOWN)
    def session_report(session_id: str) -> StoredReport:
        """The report on a session, found by its id or by the id of one of its traces."""
        report = stored_report(session_id, reader, orders, pipeline.policy)
        if report is None:
            raise _unknown(session_id)
        return report

    @router.get("/postmortems/{session_id:any_text}", response_model=PostMortem, responses=UNKNOWN)
    def session_post_mortem(session_id: str) -> Response:
        """A session's loops, what they wasted and each of its steps, under the policy in force."""
        made = history.post_mortem(session_id)
        if made is None:
            raise _unknown(session_id)
        # Encoded here, or megabytes would be encoded on the event loop, which orders need.
        outline, *steps = as_lines(made)
        return Response(f'{outline[:-1]},"steps":[{",".join(steps)}]}}', media_type="application/json")

    @router.get("/loops")
    def loops_by_fingerprint(
        since_seconds: Annotated[float | None, Query(gt=0, allow_inf_nan=False)] = None,
        service: Annotated[str, Query(max_length=LONGEST_FILTER)] = "",
        limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
    ) -> list[LoopGroup]:
        """Loops grouped by fingerprint, the most wasteful first. Times are those of the spans."""
        return history.loops(since_seconds, service, limit)

    return router


def _unknown(session_id: str) -> HTTPException:
    return HTTPException(404, f"there is no session '{printable(session_id, 80)}'")
