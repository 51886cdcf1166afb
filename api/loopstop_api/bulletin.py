"""Where notices are posted: for webhooks, and for whoever asks what has happened lately."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Query

from loopstop_api import notices
from loopstop_api.notices import Notice
from loopstop_detection.orders import Order
from loopstop_processor.live import Found
from loopstop_processor.policy_book import PolicyVersion, Refusal
from loopstop_processor.switchboard import Switchboard

KEPT = 1000


class Bulletin:
    """Safe to share between threads. Nothing here waits."""

    def __init__(self, url: str, send: Callable[[Notice], None]) -> None:
        self.url = url
        self._send = send
        self._relay: Callable[[Notice], None] = lambda _: None
        self._lock = threading.Lock()
        self._latest: deque[Notice] = deque(maxlen=KEPT)
        self._number = 0

    def follow(self, board: Switchboard, of_policy: Callable[[PolicyVersion | Refusal], Notice]) -> None:
        """Of several nodes, the one that made a change posts it and calls the webhooks. All show it."""
        is_own = board.orders.journal.is_own
        board.orders.listen(lambda *change: self.changed(*change) if is_own() else None)
        board.policy_book.listen(lambda change: self.post(of_policy(change)) if is_own() else None)
        self._relay = board.relay("notices", Notice, self._keep)

    def found(self, found: Found, stopped: bool) -> None:
        # A pause is told as its order, which has the id to approve.
        if not (stopped and found.finding.pause):
            self.post(notices.of_finding(found, stopped, self.url))

    def changed(self, change: str, order: Order, author: str) -> None:
        # A detector's kill has been told already, as a stop.
        if change == "release" or order.finding is None or order.effect == "pause":
            self.post(notices.of_order(order, author if change == "release" else None, self.url))

    def post(self, notice: Notice) -> None:
        notice.number = time.time_ns() // 1000
        self._keep(notice)
        self._relay(notice)
        self._send(notice)

    def forget(self, sessions: set[str]) -> None:
        with self._lock:
            self._latest = deque((one for one in self._latest if one.session not in sessions), maxlen=KEPT)

    def _keep(self, notice: Notice) -> None:
        # By the clock, so that a reader's place still holds after a restart, and at another node.
        with self._lock:
            notice.number = self._number = max(notice.number, self._number + 1)
            self._latest.append(notice)

    def after(self, number: int) -> list[Notice]:
        with self._lock:
            return [notice for notice in self._latest if notice.number > number]


def routes(bulletin: Bulletin) -> APIRouter:
    router = APIRouter(prefix="/api/v1", tags=["monitoring"])

    @router.get("/notices")
    async def latest_notices(
        after: Annotated[int, Query(ge=0, description="The number of the last one seen.")] = 0,
    ) -> list[Notice]:
        """What has been found and ordered, the oldest first. The last 1,000 are kept, in memory."""
        return bulletin.after(after)

    return router
