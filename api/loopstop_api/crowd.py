"""The requests that a whole fleet sends at once, and that no agent waits for."""

import selectors
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

EXPORTS = "/v1/"
REPORTS = ("/api/v1/acknowledgements", "/api/v1/presence")

_SOCKETS_A_ROUND = 4
# Read as they come, a fleet's requests would interrupt the work on spans a thousand times a second.
_GATHER_SECONDS = 0.01
# So many rounds of the event loop lie between a new connection and the start of its request.
_ROUNDS_FOR_A_NEWCOMER = 8

Ready = list[tuple[selectors.SelectorKey, int]]
Select = Callable[[float | None], Ready]


class Crowd:
    """The sockets whose last request was of that kind."""

    def __init__(self) -> None:
        self.listener: int | None = None
        self.sockets: set[int] = set()
        self.rounds_held = 0
        # While an order is being given.
        self.is_halted = False
        self.on_change: Callable[[int], None] = lambda _: None

    def note_request(self, socket: int, path: str) -> None:
        if path.startswith((EXPORTS, *REPORTS)) != (socket in self.sockets):
            self.sockets ^= {socket}
            self.on_change(socket)


# There is one event loop to a server's process, and its selector is made before anything else is.
crowd = Crowd()


class CrowdSelector(selectors.DefaultSelector):
    """An order takes several rounds of the event loop, so each has to be short, however much is ready.

    Even listing a thousand ready sockets takes milliseconds. So they are listed once and handed out a few to
    a round, while a second selector watches all the others.
    """

    def __init__(self) -> None:
        super().__init__()
        self._others = selectors.DefaultSelector()
        self._waiting: deque[tuple[int, int]] = deque()
        self._next_listing = 0.0
        crowd.on_change = self._mirror

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        self._mirror((key := super().register(fileobj, events, data)).fd)
        return key

    def modify(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        self._mirror((key := super().modify(fileobj, events, data)).fd)
        return key

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        self._mirror((key := super().unregister(fileobj)).fd)
        return key

    def select(self, timeout: float | None = None) -> Ready:
        if self._waiting or crowd.is_halted:
            ready = [
                (key.fd, events) for key, events in self._others.select(timeout if crowd.is_halted else 0)
            ]
        elif (pause := self._next_listing - time.monotonic()) > 0:
            pause = pause if timeout is None else min(pause, timeout)
            ready = [(key.fd, events) for key, events in self.wait(self._others.select, pause)]
        else:
            every = [(key.fd, events) for key, events in self.wait(super().select, timeout)]
            ready = [one for one in every if one[0] not in crowd.sockets]
            self._waiting.extend(one for one in every if one[0] in crowd.sockets)
            if self._waiting:
                self._next_listing = time.monotonic() + _GATHER_SECONDS
        if crowd.rounds_held:
            # A hold is never extended, so a stream of new connections cannot shut the crowd out.
            crowd.rounds_held -= 1
        elif any(socket == crowd.listener for socket, _ in ready):
            crowd.rounds_held = _ROUNDS_FOR_A_NEWCOMER
        for _ in range(
            0 if crowd.rounds_held or crowd.is_halted else min(_SOCKETS_A_ROUND, len(self._waiting))
        ):
            ready.append(self._waiting.popleft())
        # One that has waited may have been closed, or have stopped asking for that event.
        keys = self.get_map()
        return [(keys[fd], events & keys[fd].events) for fd, events in ready if fd in keys]

    def wait(self, select: Select, timeout: float | None) -> Ready:
        return select(timeout)

    def close(self) -> None:
        self._others.close()
        super().close()

    def _mirror(self, socket: int) -> None:
        with suppress(KeyError):
            self._others.unregister(socket)
        if socket not in crowd.sockets and (key := self.get_map().get(socket)):
            self._others.register(socket, key.events)
