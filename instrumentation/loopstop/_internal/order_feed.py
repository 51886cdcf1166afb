"""The agent's end of the push stream."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import orjson
import requests
from pydantic import ValidationError

from loopstop._internal.client import Client, ServerError
from loopstop._internal.errors import shielded
from loopstop._internal.servers import Servers
from loopstop_detection.findings import Finding
from loopstop_detection.matches import Subject
from loopstop_detection.orders import Order, StandingOrders, pause_for
from loopstop_detection.recent import Recent

# Three missed heartbeats.
_SILENCE_SECONDS = 30
# The same for an agent that has other servers to turn to, and so asks for a pulse each second.
_PULSE_SILENCE_SECONDS = 3.5
_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 4.0
_PAUSES = 4096
_HEARTBEAT = b": heartbeat"


class OrderFeed:
    """Holds the orders last heard, which stay in force while the server is away, until they expire."""

    def __init__(
        self,
        servers: Servers,
        process: str,
        on_change: Callable[[list[Order]], None],
        on_trouble: Callable[[str], None],
    ) -> None:
        """`on_change` is given the orders that have come. After a release there are none."""
        # Set when the standing orders have come, or the first try to get them has failed.
        self.tried = threading.Event()
        self.connected = False
        self.ever_connected = False
        self.on_policy: Callable[[object], None] = lambda _: None
        self.connections = 0
        # The name that the server knows this agent's token by.
        self.token = ""
        self._servers = servers
        self._process = process
        self._on_change = on_change
        self._on_trouble = on_trouble
        # A signal handler or a finalizer may come to a gate on the thread that holds it.
        self._lock = threading.RLock()
        self._orders: StandingOrders = StandingOrders()
        # Every pause met lately, with the order itself if it was made here and the server has yet to send it.
        self._pauses: Recent[str, Order | None] = Recent(_PAUSES)
        self._server_ahead_seconds: float = 0
        self._has_heard = False
        self._closed = threading.Event()

    def start(self, parent: "OrderFeed | None") -> None:
        """`parent` is the feed before a fork, whose orders hold until the server is heard from."""
        if parent:
            self._orders, self._server_ahead_seconds = parent._orders, parent._server_ahead_seconds
            self._pauses, self.token, self._has_heard = parent._pauses, parent.token, parent._has_heard
        threading.Thread(target=self._run, name="loopstop orders", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def has_orders(self) -> bool:
        with self._lock:
            return bool(self._orders)

    def reaching(self, subject: Subject) -> list[Order]:
        with self._lock:
            return self._orders.reaching(subject, self._now())

    def holding(self, subject: Subject) -> list[Order]:
        with self._lock:
            return self._orders.holding(subject, self._now())

    def stands(self, order: Order) -> bool:
        with self._lock:
            return order.id in self._orders and order.stands(self._now())

    def pause(self, session: str, finding: Finding) -> None:
        """Hold a session at once, without waiting for the server's order. A finding pauses only once."""
        with self._lock:
            order = pause_for(session, finding, self.token, self._now())
            if order.id not in self._pauses:
                self._pauses[order.id] = order
                self._orders.add(order)

    def spares(self, subject: Subject) -> bool:
        with self._lock:
            return self._orders.spares(subject, self._now())

    def _now(self) -> datetime:
        return datetime.fromtimestamp(time.time() + self._server_ahead_seconds, UTC)

    def _run(self) -> None:
        retry_seconds = _FIRST_RETRY_SECONDS
        while not self._closed.is_set():
            connections, is_moving = self.connections, False
            with shielded("listening for orders"):
                trouble = self._listen()
                # Until the others have failed too, nothing is amiss, and failing closed refuses no work.
                is_moving = self._servers.are_several and self.connections > connections
                if not self._closed.is_set() and not is_moving:
                    self._on_trouble(trouble)
            if self.connections > connections:
                retry_seconds = _FIRST_RETRY_SECONDS
            self.connected = is_moving
            self.tried.set()
            # Spread out, so that a fleet does not come back all at once. The host's `random` is left alone.
            self._closed.wait(retry_seconds * secrets.SystemRandom().uniform(0.5, 1))
            retry_seconds = min(2 * retry_seconds, _LONGEST_RETRY_SECONDS)

    def _listen(self) -> str:
        """Follow the first stream that gives the standing orders while it lasts, and say what ended it."""
        urls, connections, trouble = self._servers.from_home(), self.connections, ""
        if connections:
            urls.append(urls.pop(0))
        while urls and self.connections == connections and not self._closed.is_set():
            try:
                response = self._servers.race(urls, self._open)
            except ServerError as error:
                return f"{trouble}; {error}" if trouble else str(error)
            urls.remove(self._servers.home)
            trouble = f"the connection to {self._servers.home} was lost"
            with response, suppress(requests.RequestException):
                self.token = response.headers.get("Loopstop-Token", "")
                if self._servers.are_several and "Loopstop-Cut-Off" in response.headers:
                    trouble = f"the server at {self._servers.home} is cut off from its cluster"
                    self._make_do_with(response)
                    continue
                for name, data in self._events(response):
                    self._apply(name, data)
        return trouble

    def _open(self, client: Client) -> requests.Response:
        params, seconds = {"process": self._process}, float(_SILENCE_SECONDS)
        if self._servers.are_several:
            params, seconds = params | {"pulse": "true"}, _PULSE_SILENCE_SECONDS
        response = client.request("GET", "/api/v1/push", seconds, stream=True, params=params)
        if not response.headers.get("Content-Type", "").startswith("text/event-stream"):
            response.close()
            raise ServerError(f"what answers at {client.url} is not Loopstop")
        return response

    def _make_do_with(self, response: requests.Response) -> None:
        """Old orders are better than none, but must not replace those that are held, which may be newer."""
        for name, data in () if self._has_heard else self._events(response):
            self._apply(name, data, is_current=False)
            if name == "standing":
                return

    def _events(self, response: requests.Response) -> Iterator[tuple[str, Any]]:
        name = ""
        # The stream is chunked, so a read returns what has come and does not wait to be filled.
        for line in response.iter_lines(chunk_size=1 << 16):
            if self._closed.is_set():
                return
            field, _, value = line.partition(b": ")
            if field == b"event":
                name = value.decode()
            elif field == b"data" and name in ("standing", "order", "release"):
                yield name, orjson.loads(value)
            elif field == b"data" and name == "policy":
                self.on_policy(orjson.loads(value))
            elif line.startswith(_HEARTBEAT):
                self._keep_time(line.removeprefix(_HEARTBEAT))

    def _keep_time(self, server_time: bytes) -> None:
        """An event that waited while this process was frozen has set its clock back. So can the system."""
        with self._lock:
            with suppress(ValueError):
                self._server_ahead_seconds = float(server_time) - time.time()
            self._orders.current(self._now())

    def _apply(self, name: str, data: Any, is_current: bool = True) -> None:
        orders = []
        for record in data["orders"]:
            # An order that a newer server matches in a way unknown here is not for us to guess at.
            with suppress(ValidationError):
                orders.append(Order.model_validate(record))
        with self._lock:
            self._server_ahead_seconds = data["now"] - time.time()
            if name == "standing":
                self._orders = StandingOrders()
                self._has_heard = True
                self.connections += is_current
                for approved in data.get("approved", ()):
                    self._pauses[approved] = None
                for own in filter(None, self._pauses.values()):
                    self._orders.add(own)
            for order in orders:
                if order.effect == "pause":
                    self._pauses[order.id] = None
                if name == "release":
                    self._orders.remove(order.id)
                else:
                    self._orders.add(order)
        if name == "standing" and is_current:
            self.connected = self.ever_connected = True
            self.tried.set()
        self._on_change([] if name == "release" else orders)
