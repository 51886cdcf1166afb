"""Routes that move recordings in and out of the store."""

import asyncio
from itertools import chain
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from loopstop_api.otlp_http import PROTOBUF
from loopstop_api.problems import UNKNOWN
from loopstop_api.uploads import Uploads
from loopstop_detection.findings import Finding
from loopstop_detection.text import printable
from loopstop_processor.errors import BadTrace, TooLarge, Unavailable
from loopstop_processor.imports import Imported, Importer
from loopstop_processor.order_book import OrderBook, OrderRecord
from loopstop_processor.otlp.batch import from_protobuf
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.store.reader import Reader

_IMPORTS_AT_ONCE = 2
_BINARY: dict[str, Any] = {"content": {PROTOBUF: {"schema": {"type": "string", "format": "binary"}}}}

Session = Annotated[str, Query(min_length=1, description="Its id, or the id of one of its traces.")]


class Enforcement(BaseModel):
    session_id: str
    live_findings: list[Finding] = Field(description="What was found at the time, or by an import.")
    orders: list[OrderRecord] = Field(description="Orders that named this session, or that stopped it.")


def routes(reader: Reader, importer: Importer, orders: OrderBook, pipeline: Pipeline) -> APIRouter:
    router = APIRouter(prefix="/api/v1", tags=["sessions"])
    room = asyncio.Semaphore(_IMPORTS_AT_ONCE)

    @router.get("/spans", response_class=Response, responses=UNKNOWN | {200: _BINARY})
    def session_spans(session: Session) -> Response:
        """A session's spans as one OTLP request in protobuf, each once and just as it was sent."""
        # End to end, the parts are one request.
        parts = (part.SerializeToString() for part in reader.spans_in_parts(reader.names(session)))
        if (first := next(parts, None)) is None:
            raise HTTPException(404, f"there is no session '{printable(session, 80)}'")
        return StreamingResponse(chain([first], parts), media_type=PROTOBUF)

    @router.get("/enforcement")
    def session_enforcement(session: Session) -> Enforcement:
        """What the server has on record about a session beside its spans. Nothing is replayed."""
        names = reader.names(session)
        return Enforcement(
            session_id=names.id, live_findings=reader.findings(names), orders=orders.concerning(names.every)
        )

    @router.post("/imports", openapi_extra={"requestBody": {"required": True, **_BINARY}})
    async def import_spans(
        request: Request,
        session: Annotated[
            str | None, Query(min_length=1, description="Whose all the spans are, if it comes in parts.")
        ] = None,
        judge: Annotated[
            bool | None, Query(description="Whether to look for findings. By default, where a span is new.")
        ] = None,
    ) -> Imported:
        """Store an OTLP request of whole sessions as history. It stops nobody and spends no budget."""
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != PROTOBUF:
            raise HTTPException(415, f"send OTLP traces, with Content-Type: {PROTOBUF}")
        if room.locked():
            raise Unavailable("the server is busy with other imports")
        async with room:
            try:
                body = await Uploads().whole_body(request)
                return await asyncio.to_thread(
                    lambda: importer.take(from_protobuf(body), pipeline.policy, session, judge)
                )
            except BadTrace as error:
                status = 413 if isinstance(error, TooLarge) else 400
                raise HTTPException(status, f"the body was refused: {error}") from None

    return router
