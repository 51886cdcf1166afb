"""Keeps an operator's request from queueing behind those that a whole fleet sends at once."""

import asyncio
from collections import deque

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loopstop_api.crowd import EXPORTS, REPORTS, crowd
from loopstop_processor.right_of_way import right_of_way

_ORDERS = ("/api/v1/kills", "/api/v1/pauses", "/api/v1/exemptions", "/api/v1/orders")
_LONGEST_HALT_SECONDS = 0.1

_Line = deque[asyncio.Future[None]]


class Turnstile:
    """The event loop finishes all that is ready before it looks for more, and an order takes several rounds.

    So the crowd is let through a few to a round: to begin, to read on in a long body, and to answer.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        # A line each, so that neither kind can shut out the other, and what has begun is finished soon.
        self._exports: _Line = deque()
        self._reports: _Line = deque()
        self._begun: _Line = deque()
        self._next_round: asyncio.Handle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if path.startswith(EXPORTS):
            await self._in_turns(self._exports, scope, receive, send)
        elif path.startswith(REPORTS):
            await self._in_turns(self._reports, scope, receive, send)
        elif path.startswith(_ORDERS) and scope["method"] != "GET":
            await self._ahead(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _ahead(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The crowd is halted, since the thread that writes the order has to share the interpreter with it.
        crowd.is_halted = True
        right_of_way.insist(_LONGEST_HALT_SECONDS)
        self._schedule(_LONGEST_HALT_SECONDS)
        try:
            await self._app(scope, receive, send)
        finally:
            self._schedule(0)

    async def _in_turns(self, line: _Line, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_in_turn() -> Message:
            message = await receive()
            if message.get("more_body"):
                await self._turn(self._begun)
            return message

        async def send_in_turn(message: Message) -> None:
            if message["type"] == "http.response.start":
                await self._turn(self._begun)
            await send(message)

        await self._turn(line)
        await self._app(scope, receive_in_turn, send_in_turn)

    def _turn(self, line: _Line) -> asyncio.Future[None]:
        line.append(asyncio.get_running_loop().create_future())
        if not self._next_round:
            self._schedule(0)
        return line[-1]

    def _schedule(self, seconds: float) -> None:
        if self._next_round:
            self._next_round.cancel()
        self._next_round = asyncio.get_running_loop().call_later(seconds, self._let_through)

    def _let_through(self) -> None:
        self._next_round, crowd.is_halted = None, False
        lines = (self._begun, self._begun, self._begun, self._exports, self._reports)
        for line in () if crowd.rounds_held else lines:
            if line and not (turn := line.popleft()).cancelled():
                turn.set_result(None)
        if any(lines):
            self._schedule(0)
