"""The push stream: server-sent events that give every standing order, then each change."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass, field

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from loopstop_api.crowd import crowd
from loopstop_detection.orders import Order
from loopstop_processor.order_book import OrderBook

HEARTBEAT_SECONDS = 10
_PULSE_SECONDS = 1
BACKLOG_BYTES = 4 << 20
_APPROVALS = 256
# An agent reads so many in a small part of the second that its first gate waits.
QUICKLY_READ = 500


@dataclass(slots=True, eq=False)
class _Subscriber:
    connection: asyncio.WriteTransport
    most_unsent: int
    wants_pulse: bool
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)


class HttpProtocol(HttpToolsProtocol):
    """Leaves the connection in `request.state.connection`, and tells the event loop whose it is."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, "connection": transport}
        self._socket_number = transport.get_extra_info("socket").fileno()

    def on_headers_complete(self) -> None:
        crowd.note_request(self._socket_number, self.url.decode("latin-1"))
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        crowd.sockets.discard(self._socket_number)
        super().connection_lost(exc)


class Push:
    """Make this on the event loop. The order book may then change on any thread."""

    def __init__(self, orders: OrderBook, heartbeat_seconds: float = HEARTBEAT_SECONDS) -> None:
        self._orders = orders
        self._loop = asyncio.get_running_loop()
        self._subscribers: set[_Subscriber] = set()
        self._published: dict[str, bytes] = {}
        # An agent that has paused itself holds that order on its own word, so its absence would not lift it.
        self._approved: deque[str] = deque(maxlen=_APPROVALS)
        # By id. A fleet that reconnects would otherwise have each order written out once for each agent.
        self._written: dict[str, tuple[Order, orjson.Fragment]] = {}
        self._closed = False
        self._heartbeat_seconds = heartbeat_seconds
        self._heartbeat = self._loop.call_later(heartbeat_seconds, self._beat)
        self._pulse = self._loop.call_later(_PULSE_SECONDS, self._throb)
        orders.listen(self._changed)

    @property
    def subscribers(self) -> int:
        return len(self._subscribers)

    def publish(self, name: str, data: object) -> None:
        """Send an event to all, from any thread. Later subscribers get the latest of each name first."""
        self._published[name] = event = _event(name, data)
        self._send(event)

    async def events(
        self, connection: asyncio.WriteTransport, pulse: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """The body of a chunked response, which lasts until the server stops.

        The events themselves are written straight to the connection. Waking a task for each subscriber, to
        pass an order down through the framework, takes three times as long.
        """
        # Whatever holds back the headers until it has seen some of the body lets them go now.
        yield b""
        opening = b"".join(self._opening())
        if self._closed or connection.is_closing():
            return
        connection.write(_chunk(opening))
        subscriber = _Subscriber(connection, len(opening) + BACKLOG_BYTES, pulse)
        self._subscribers.add(subscriber)
        try:
            await subscriber.dismissed.wait()
        finally:
            self._subscribers.discard(subscriber)

    def close(self) -> None:
        self._closed = True
        self._heartbeat.cancel()
        self._pulse.cancel()
        for subscriber in self._subscribers:
            subscriber.dismissed.set()
            if subscriber.connection.get_write_buffer_size():
                subscriber.connection.abort()

    def _opening(self) -> Iterator[bytes]:
        yield from self._published.values()
        self._written = {order.id: self._with_text(order) for order in self._orders.standing()}
        standing = self._written.values()
        if len(standing) > QUICKLY_READ:
            # A storm of detectors' orders must not make an agent miss the one that an operator gave about it.
            yield _orders_event("order", (text for order, text in standing if not order.detector))
        # This comes last, because it is what an agent's first gate waits for. A change that it already
        # shows may be repeated, but none can be missed.
        yield _orders_event("standing", (text for _, text in standing), approved=list(self._approved))

    def _with_text(self, order: Order) -> tuple[Order, orjson.Fragment]:
        # A deletion rewords an order and keeps its id.
        known = self._written.get(order.id)
        return known if known and known[0] is order else (order, _written(order))

    def _changed(self, change: str, order: Order, _author: str) -> None:
        if change == "release" and order.effect == "pause" and order.finding:
            self._approved.append(order.id)
        self._send(_orders_event(change, [_written(order)]))

    def _send(self, event: bytes) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(self._broadcast, event)

    def _beat(self) -> None:
        self._broadcast(b": heartbeat %.3f\n\n" % time.time())
        self._heartbeat = self._loop.call_later(self._heartbeat_seconds, self._beat)

    def _throb(self) -> None:
        """An agent that misses this moves to another node, as it should if this one hears of no orders."""
        if not self._orders.journal.is_cut_off():
            self._write(b":\n\n", (one for one in self._subscribers if one.wants_pulse))
        self._pulse = self._loop.call_later(_PULSE_SECONDS, self._throb)

    def _broadcast(self, event: bytes) -> None:
        self._write(event, self._subscribers)

    def _write(self, event: bytes, subscribers: Iterable[_Subscriber]) -> None:
        chunk = _chunk(event)
        for subscriber in subscribers:
            connection = subscriber.connection
            if connection.get_write_buffer_size() > subscriber.most_unsent:
                # It has stopped reading. When it connects again it gets the whole set.
                connection.abort()
            elif not connection.is_closing():
                connection.write(chunk)


def _chunk(content: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(content), content)


def _written(order: Order) -> orjson.Fragment:
    return orjson.Fragment(order.model_dump_json(include=set(Order.model_fields)))


def _orders_event(name: str, orders: Iterable[orjson.Fragment], **more: object) -> bytes:
    # The server's time lets an agent expire orders rightly whatever its own clock says.
    return _event(name, {"now": time.time(), "orders": list(orders), **more})


def _event(name: str, data: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), orjson.dumps(data))
