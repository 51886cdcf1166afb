"""The routes that delete a user's or a session's data, and the one that gives a backup."""

import asyncio
import threading
from collections.abc import AsyncIterator, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette.types import Receive, Scope, Send

from loopstop_api.control import Words
from loopstop_api.problems import UNKNOWN
from loopstop_detection.text import printable
from loopstop_processor.control_file import ControlFile
from loopstop_processor.errors import Unavailable
from loopstop_processor.store.clients import Clients
from loopstop_processor.upkeep.backup import backup
from loopstop_processor.upkeep.deletion_book import Deletion
from loopstop_processor.upkeep.keeper import Keeper
from loopstop_processor.upkeep.selection import Extent, Whose

_ZIP = "application/zip"
_ARCHIVE: dict[str, Any] = {"content": {_ZIP: {"schema": {"type": "string", "format": "binary"}}}}


class NewDeletion(Whose):
    reason: Words
    author: Words = Field(default="api", description="Used only where the token has no name of its own.")


class _Download(StreamingResponse):
    """Ends early if the server is stopping, which would else wait for it. The file then has no manifest."""

    def __init__(self, pieces: Generator[bytes, None, None], stopping: asyncio.Event) -> None:
        # One thread, so that the pieces are closed only after the one that is being made.
        self._pieces, self._thread = pieces, ThreadPoolExecutor(1, "loopstop-backup")
        super().__init__(self._until(stopping), media_type=_ZIP)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            # Left to the garbage collector, a download that was broken off would keep its query open.
            closed = self._thread.submit(self._pieces.close)
            self._thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))

    async def _until(self, stopping: asyncio.Event) -> AsyncIterator[bytes]:
        while not stopping.is_set():
            if (piece := await asyncio.wrap_future(self._thread.submit(next, self._pieces, None))) is None:
                return
            yield piece


def routes(keeper: Keeper, clients: Clients, control_file: ControlFile, stopping: asyncio.Event) -> APIRouter:
    router = APIRouter(prefix="/api/v1", tags=["data"])
    one_backup = threading.Lock()

    @router.get("/deletions/preview")
    def preview_deletion(whose: Annotated[Whose, Query()]) -> Extent:
        """What a deletion of this session or user would remove. Nothing is changed."""
        return keeper.preview(whose)

    @router.post("/deletions", status_code=202)
    def delete_data(body: NewDeletion, request: Request) -> Deletion:
        """Delete all that has been received of a session or a user. It is done when it has a `done_at`."""
        return keeper.delete(body, request.state.holder.name or body.author, body.reason)

    @router.get("/deletions")
    def latest_deletions(limit: Annotated[int, Query(ge=1, le=1000)] = 100) -> list[Deletion]:
        """The newest first."""
        return keeper.deletions(limit)

    @router.get("/deletions/{deletion_id}", responses=UNKNOWN)
    def one_deletion(deletion_id: str) -> Deletion:
        """Whether a deletion is done, or what holds it up."""
        if deletion := keeper.deletion(deletion_id):
            return deletion
        raise HTTPException(404, f"there is no deletion '{printable(deletion_id, 80)}'")

    def alone() -> Generator[bytes, None, None]:
        if not one_backup.acquire(blocking=False):
            raise Unavailable("another backup is being made")
        try:
            with closing(backup(clients, control_file)) as pieces:
                yield from pieces
        finally:
            one_backup.release()

    @router.post("/backups", response_class=StreamingResponse, responses={200: _ARCHIVE})
    def make_backup() -> StreamingResponse:
        """Both stores as one ZIP file, for `loopstop restore`. It is whole if it has `manifest.json`."""
        pieces = alone()
        next(pieces)
        return _Download(pieces, stopping)

    return router
