"""Two workers can make one finding, when a session passes between them. Only the first tells of it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from nats.js.errors import KeyWrongLastSequenceError

from loopstop_detection.text import digest
from loopstop_processor.cluster.connection import FAILURES, REQUEST_SECONDS, RETRY_SECONDS
from loopstop_processor.cluster.node import Node
from loopstop_processor.live import Found

_REMEMBERED_SECONDS = 86_400
# After this, an alert that may be a second one is better than none.
_PATIENCE_SECONDS = 15.0


class Teller:
    def __init__(self, node: Node, tell: Callable[[Found, bool], None]) -> None:
        self._connection, self._node, self._tell = node.control, node.id.encode(), tell
        self._told = node.control.bucket("told", max_age=_REMEMBERED_SECONDS)
        self._under_way: set[Future[None]] = set()

    def found(self, found: Found, stops: bool) -> None:
        self._under_way.add(telling := self._connection.spawn(self._tell_if_first(found, stops)))
        telling.add_done_callback(self._under_way.discard)

    def close(self) -> None:
        wait(self._under_way.copy(), REQUEST_SECONDS)

    async def _tell_if_first(self, found: Found, stops: bool) -> None:
        if await self._is_first(f"{digest(found.step.token, found.finding.id):016x}"):
            self._tell(found, stops)

    async def _is_first(self, key: str) -> bool:
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < give_up_at:
            try:
                try:
                    await self._told.update(key, self._node, last=0)
                except KeyWrongLastSequenceError:
                    # It may be this node's own try, whose answer was lost.
                    return (await self._told.get(key)).value == self._node
                return True
            except FAILURES:
                await asyncio.sleep(RETRY_SECONDS)
        return True
