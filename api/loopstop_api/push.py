"""The push stream: server-sent events that give every standing order, then each change."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field

import orjson

from loopstop_detection.orders import Order
from loopstop_processor.order_book import OrderBook

HEARTBEAT_SECONDS = 10
BACKLOG_BYTES = 4 << 20
_HEARTBEAT = b": heartbeat\n\n"


@dataclass(slots=True, eq=False)
class _Subscriber:
    unsent: list[bytes] = field(default_factory=list)
    unsent_bytes: int = 0
    wake: asyncio.Event = field(default_factory=asyncio.Event)


class Push:
    """Make this on the event loop. The order book may then change on any thread."""

    def __init__(self, orders: OrderBook, heartbeat_seconds: float = HEARTBEAT_SECONDS) -> None:
        self._orders = orders
        self._loop = asyncio.get_running_loop()
        self._subscribers: set[_Subscriber] = set()
        self._published: dict[str, bytes] = {}
        self._closed = False
        self._heartbeat_seconds = heartbeat_seconds
        self._heartbeat = self._loop.call_later(heartbeat_seconds, self._beat)
        orders.listen(self._changed)

    @property
    def subscribers(self) -> int:
        return len(self._subscribers)

    def publish(self, name: str, data: object) -> None:
        """Send an event to all, from any thread. Later subscribers get the latest of each name first."""
        self._published[name] = event = _event(name, data)
        self._send(event)

    async def events(self) -> AsyncGenerator[bytes, None]:
        # Subscribing first can repeat a change that the full set already shows, but cannot miss one.
        subscriber = _Subscriber()
        self._subscribers.add(subscriber)
        try:
            # `standing` comes last, because it is what an agent's first gate waits for.
            unsent = [*self._published.values(), _orders_event("standing", self._orders.standing())]
            while subscriber in self._subscribers and not self._closed:
                yield b"".join(unsent)
                await subscriber.wake.wait()
                subscriber.wake.clear()
                unsent, subscriber.unsent, subscriber.unsent_bytes = subscriber.unsent, [], 0
        finally:
            self._subscribers.discard(subscriber)

    def close(self) -> None:
        self._closed = True
        self._heartbeat.cancel()
        for subscriber in self._subscribers:
            subscriber.wake.set()

    def _changed(self, change: str, order: Order, _author: str) -> None:
        self._send(_orders_event(change, [order]))

    def _send(self, event: bytes) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(self._broadcast, event)

    def _beat(self) -> None:
        # One timer for all: a time-out on each subscriber's wait would cost more than sending the order.
        self._broadcast(_HEARTBEAT)
        self._heartbeat = self._loop.call_later(self._heartbeat_seconds, self._beat)

    def _broadcast(self, event: bytes) -> None:
        for subscriber in list(self._subscribers):
            if subscriber.unsent_bytes > BACKLOG_BYTES:
                # It has stopped reading. When it connects again it gets the whole set.
                self._subscribers.discard(subscriber)
                subscriber.unsent.clear()
            else:
                subscriber.unsent.append(event)
                subscriber.unsent_bytes += len(event)
            subscriber.wake.set()


def _orders_event(name: str, orders: Iterable[Order]) -> bytes:
    # The server's time lets an agent expire orders rightly whatever its own clock says.
    fields = set(Order.model_fields)
    records = [order.model_dump(mode="json", include=fields) for order in orders]
    return _event(name, {"now": time.time(), "orders": records})


def _event(name: str, data: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), orjson.dumps(data))
