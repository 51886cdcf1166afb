"""The push stream: server-sent events that give every standing order, then each change."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable

import orjson

from loopstop_detection.orders import Order
from loopstop_processor.order_book import OrderBook

HEARTBEAT_SECONDS = 10
_BACKLOG = 10_000


class Push:
    """Make this on the event loop. The order book may then change on any thread."""

    def __init__(self, orders: OrderBook) -> None:
        self._orders = orders
        self._loop = asyncio.get_running_loop()
        self._subscribers: set[asyncio.Queue[bytes | None]] = set()
        self._closed = False
        orders.listen(self._changed)

    @property
    def subscribers(self) -> int:
        return len(self._subscribers)

    async def events(self) -> AsyncIterator[bytes]:
        # Subscribing first can repeat a change that the full set already shows, but cannot miss one.
        queue: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._subscribers.add(queue)
        try:
            event: bytes | None = _event("standing", self._orders.standing())
            while event and not self._closed:
                yield event
                try:
                    event = await asyncio.wait_for(queue.get(), HEARTBEAT_SECONDS)
                except TimeoutError:
                    event = b": heartbeat\n\n"
        finally:
            self._subscribers.discard(queue)

    def close(self) -> None:
        self._closed = True
        for queue in self._subscribers:
            queue.put_nowait(None)

    def _changed(self, change: str, order: Order, _author: str) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(self._broadcast, _event(change, [order]))

    def _broadcast(self, event: bytes) -> None:
        for queue in list(self._subscribers):
            if queue.qsize() < _BACKLOG:
                queue.put_nowait(event)
            else:
                # It has stopped reading. When it connects again it gets the whole set.
                self._subscribers.discard(queue)
                queue.put_nowait(None)


def _event(name: str, orders: Iterable[Order]) -> bytes:
    # The server's time lets an agent expire orders rightly whatever its own clock says.
    fields = set(Order.model_fields)
    data = {"now": time.time(), "orders": [order.model_dump(mode="json", include=fields) for order in orders]}
    return b"event: %s\ndata: %s\n\n" % (name.encode(), orjson.dumps(data))
