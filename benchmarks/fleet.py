"""The agents of `kill_latency.py`. Each function is a process, and tells its pipe when orders take hold."""

import asyncio
import gc
import heapq
import logging
import random
import selectors
import socket
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from multiprocessing.connection import Connection

import httptools
import orjson

import loopstop
from loopstop._internal.link import ACKNOWLEDGEMENT_SECONDS
from loopstop_detection.matches import Subject
from loopstop_detection.orders import Order, StandingOrders

# As in the library, which reports its work at most this often.
_PRESENCE_SECONDS = 1.0
_POSTS_AT_A_TIME = 10


def real_agent(url: str, pipe: Connection) -> None:
    """The whole library, in a tool that waits until a kill cuts it off."""
    loopstop.init(url=url, service="real")
    logging.getLogger("loopstop").setLevel(logging.ERROR)

    @loopstop.tool
    async def wait() -> None:
        pipe.send(time.monotonic())
        await asyncio.Event().wait()

    async def stopped_at() -> float:
        while True:
            try:
                async with loopstop.session():
                    await wait()
            except loopstop.AgentKilled as killed:
                if killed.order and killed.order.id not in orders:
                    orders.add(killed.order.id)
                    return time.monotonic()
            # The release has yet to come.
            await asyncio.sleep(0.02)

    orders: set[str] = set()
    with asyncio.Runner() as runner:
        while pipe.recv():
            pipe.send(runner.run(stopped_at()))


def stand_ins(port: int, count: int, pipe: Connection) -> None:
    """Reports each event when the last stand-in has applied it."""
    applied: Counter[tuple[str, str]] = Counter()

    def on_applied(name: str, order: str) -> None:
        applied[name, order] += 1
        if applied[name, order] == count:
            pipe.send(time.monotonic())

    network = _Network(port)
    agents = [_StandIn(f"stand-in-{number}", network, on_applied) for number in range(count)]
    # A real agent's collector would not stop a thousand others.
    gc.disable()
    while agents:
        network.step()


@lru_cache(16)
def _parsed(event: bytes) -> tuple[str, list[Order]]:
    """Once for all who get the same bytes. Real agents would do this side by side, and not in turn."""
    name, _, data = event.removeprefix(b"event: ").partition(b"\ndata: ")
    records = orjson.loads(data)["orders"] if name in (b"order", b"release") else []
    return name.decode(), [Order.model_validate(record) for record in records]


class _Network:
    def __init__(self, port: int) -> None:
        self._port = port
        self._selector = selectors.DefaultSelector()
        self.afterwards: list[Callable[[], None]] = []
        self._later: list[tuple[float, int, Callable[[], None]]] = []

    def connect(self, listener: object, is_push: bool = False) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self._port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        parser = httptools.HttpResponseParser(listener)
        self._selector.register(connection, selectors.EVENT_READ, (parser, is_push))
        return connection

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._later, (time.monotonic() + seconds, id(action), action))

    def step(self) -> None:
        """Orders come first, since one real agent's answers do not hold up another's reading."""
        due = max(0, self._later[0][0] - time.monotonic()) if self._later else None
        ready = [key for key, _ in self._selector.select(0 if self.afterwards else due)]
        pushed = [key for key in ready if key.data[1]]
        for key in pushed or ready[:_POSTS_AT_A_TIME]:
            assert isinstance(key.fileobj, socket.socket)
            if not (data := key.fileobj.recv(1 << 16)):
                raise ConnectionError("the server hung up on a stand-in")
            key.data[0].feed_data(data)
        for _ in range(0 if pushed else _POSTS_AT_A_TIME):
            if self.afterwards:
                self.afterwards.pop()()
            if self._later and self._later[0][0] <= time.monotonic():
                heapq.heappop(self._later)[2]()


class _Poster:
    """A connection with one request at a time, whose body is made when it is sent."""

    def __init__(
        self, network: _Network, path: str, delay: Callable[[], float], body: Callable[[], object]
    ) -> None:
        self._network, self._path, self._delay, self._body = network, path.encode(), delay, body
        self._connection: socket.socket | None = None
        self._busy = self._wanted = False

    def want(self) -> None:
        self._wanted = True
        if not self._busy:
            self._busy = True
            self._network.after(self._delay(), self._post)

    def on_status(self, status: bytes) -> None:
        if status not in (b"OK", b"No Content"):
            raise ConnectionError(f"{self._path.decode()} answered {status.decode()}")

    def on_message_complete(self) -> None:
        self._busy = False
        if self._wanted:
            self.want()

    def _post(self) -> None:
        self._wanted, body = False, orjson.dumps(self._body())
        self._connection = self._connection or self._network.connect(self)
        head = b"POST %s HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: %d"
        self._connection.sendall(head % (self._path, len(body)) + b"\r\n\r\n" + body)


class _StandIn:
    """An agent with one session at work, with the library's orders but not its threads or HTTP client."""

    def __init__(self, name: str, network: _Network, on_applied: Callable[[str, str], None]) -> None:
        self._name, self._network, self._on_applied = name, network, on_applied
        self._subject = Subject(session=name, agent_path=("stand-in",), service="stand-in")
        self._orders = StandingOrders()
        self._unread = b""
        self._unsent: list[dict[str, object]] = []
        self._is_stopped = False
        linger, phase = random.uniform(*ACKNOWLEDGEMENT_SECONDS), random.uniform(0, _PRESENCE_SECONDS)
        self._acknowledgements = _Poster(network, "/api/v1/acknowledgements", lambda: linger, self._take)
        self._presence = _Poster(
            network, "/api/v1/presence", lambda: (phase - time.monotonic()) % _PRESENCE_SECONDS, self._work
        )
        request = f"GET /api/v1/push?process={name} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
        network.connect(self, is_push=True).sendall(request.encode())

    def on_body(self, piece: bytes) -> None:
        *events, self._unread = (self._unread + piece).split(b"\n\n")
        for event in events:
            name, orders = _parsed(event)
            if name == "standing":
                self._on_applied(name, "")
            for order in orders:
                self._apply(name, order)

    def _apply(self, name: str, order: Order) -> None:
        if name == "release":
            self._orders.remove(order.id)
        else:
            self._orders.add(order)
        self._is_stopped = bool(self._orders.reaching(self._subject, datetime.now(UTC)))
        if order.match.all and self._is_stopped == (name == "order"):
            self._on_applied(name, order.id)
            self._network.afterwards.append(lambda: self._answer(order, name))

    def _answer(self, order: Order, name: str) -> None:
        self._presence.want()
        if name == "release":
            return
        own = {"order": order.id, "process": self._name, "service": "stand-in", "clock_ns": time.time_ns()}
        for state, session in (("received", self._name), ("received", ""), ("stopped", self._name)):
            self._unsent.append(own | {"state": state, "session": session})
        self._acknowledgements.want()

    def _take(self) -> object:
        batch, self._unsent = self._unsent, []
        return batch

    def _work(self) -> object:
        work = [] if self._is_stopped else [{"session": self._name, "agent_path": ["stand-in"]}]
        return {"process": self._name, "service": "stand-in", "work": work}
