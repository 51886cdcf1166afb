"""Group commit for acknowledgements, of which one order brings thousands."""

import asyncio
from concurrent.futures import Executor

from loopstop_detection.presence import Acknowledgement
from loopstop_processor.order_book import OrderBook

# A new order waits for the group that is being written, and for no other.
_GROUP = 500
_LINGER_SECONDS = 0.02


class Acknowledgements:
    """For the event loop. It takes one of `threads` at most."""

    def __init__(self, orders: OrderBook, threads: Executor) -> None:
        self._orders = orders
        self._threads = threads
        self._writing = asyncio.Lock()
        self._filling: tuple[list[Acknowledgement], asyncio.Task[None]] | None = None

    async def record(self, acknowledgements: list[Acknowledgement]) -> None:
        """Returns when they are on disk. Raises Unavailable."""
        for start in range(0, len(acknowledgements), _GROUP):
            some = acknowledgements[start : start + _GROUP]
            if not self._filling or len(self._filling[0]) + len(some) > _GROUP:
                group: list[Acknowledgement] = []
                self._filling = group, asyncio.create_task(self._write(group))
            group, written = self._filling
            group += some
            await asyncio.shield(written)

    async def _write(self, group: list[Acknowledgement]) -> None:
        await asyncio.sleep(_LINGER_SECONDS)
        async with self._writing:
            if self._filling and self._filling[0] is group:
                self._filling = None
            await asyncio.get_running_loop().run_in_executor(self._threads, self._orders.acknowledge, group)
