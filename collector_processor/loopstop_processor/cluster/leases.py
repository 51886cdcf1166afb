"""Which nodes are alive, and which of them holds each job that only one may do.

One key holds the members and their leases, and changes by compare-and-set. Each member also writes a key of
its own as a pulse. One whose pulse stands still is struck off by its neighbours, with all its leases. Each
goes by its own stopwatch, and only while it reaches NATS: clocks need not agree, and an election in NATS
costs nobody a lease.
"""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError

from loopstop_processor.cluster.connection import FAILURES, Connection
from loopstop_processor.errors import Unavailable

logger = logging.getLogger("loopstop.cluster")

LEASE_SECONDS = 5.0
ROUND_SECONDS = 0.5
_NEIGHBOURS = 4
_TABLE = "table"


@dataclass(slots=True)
class Table:
    members: list[str] = field(default_factory=list)
    # A lease's name, and the member that holds it.
    holders: dict[str, str] = field(default_factory=dict)
    revision: int = 0

    def strike_off(self, node: str) -> None:
        self.members = [member for member in self.members if member != node]
        self.holders = {name: holder for name, holder in self.holders.items() if holder != node}


class Leases:
    """A job must bear a round's overlap: NATS 2.9 can accept both of two writes that race."""

    def __init__(self, connection: Connection) -> None:
        """Joins the cluster. Raises CannotStart."""
        self.node = secrets.token_hex(6)
        # As last read. It is replaced and never changed, so any thread may read it.
        self.table = Table()
        self._connection = connection
        self._tables = connection.bucket("leases")
        self._pulses = connection.bucket("pulses", max_age=3600)
        self._listeners: list[Callable[[], None]] = []
        self._changing = asyncio.Lock()
        self._confirmed_at = -LEASE_SECONDS
        # A neighbour's latest pulse, and when it was first seen.
        self._watched: dict[str, tuple[int, float]] = {}
        connection.set_up(self._round)
        self._rounds = connection.spawn(self._keep_up())

    @property
    def is_current(self) -> bool:
        """Whether this node has been in touch so lately that it cannot have been struck off."""
        return time.monotonic() - self._confirmed_at < LEASE_SECONDS

    def members(self) -> list[str]:
        return self.table.members

    def holder(self, name: str) -> str | None:
        return self.table.holders.get(name)

    def holds(self, name: str) -> bool:
        return self.is_current and self.holder(name) == self.node

    def listen(self, listener: Callable[[], None]) -> None:
        """It is called after each round, on the connection's loop, and must not wait."""
        self._listeners.append(listener)

    def acquire(self, *names: str) -> bool:
        """Take those that are free, and say whether all are now held. Raises Unavailable."""

        def take(table: Table) -> None:
            if self.node in table.members:
                table.holders = dict.fromkeys(names, self.node) | table.holders

        self._connection.call(self._change(take))
        return all(map(self.holds, names))

    def release(self, *names: str) -> None:
        """Raises Unavailable."""

        def give_up(table: Table) -> None:
            for name in names:
                if table.holders.get(name) == self.node:
                    del table.holders[name]

        self._connection.call(self._change(give_up))

    def close(self) -> None:
        self._rounds.cancel()
        with suppress(Unavailable):
            self._connection.call(self._change(lambda table: table.strike_off(self.node)), LEASE_SECONDS)

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            try:
                await self._round()
            except FAILURES:
                # What kept this node from writing may have kept its neighbours too.
                self._watched.clear()
            for listener in self._listeners:
                listener()

    async def _round(self) -> None:
        began = time.monotonic()
        await self._pulses.put(self.node, b"")
        await self._change(self._join)
        self._confirmed_at = began
        members = self.table.members
        place = members.index(self.node) if self.node in members else 0
        neighbours = (members[place + 1 :] + members[:place])[:_NEIGHBOURS]
        self._watched = {node: seen for node, seen in self._watched.items() if node in neighbours}
        for node in neighbours:
            await self._look_at(node)

    def _join(self, table: Table) -> None:
        table.members = sorted({*table.members, self.node})

    async def _look_at(self, node: str) -> None:
        asked_at = time.monotonic()
        try:
            pulse = (await self._pulses.get(node)).revision or 0
        except KeyNotFoundError:
            pulse = 0
        if node not in self._watched or self._watched[node][0] != pulse:
            self._watched[node] = pulse, time.monotonic()
        elif asked_at - self._watched[node][1] > LEASE_SECONDS:
            logger.warning("Node %s has been silent for %g s. Its work goes to others.", node, LEASE_SECONDS)
            await self._change(lambda table: table.strike_off(node))

    async def _change(self, edit: Callable[[Table], None]) -> None:
        async with self._changing:
            self.table = await self._changed(edit)

    async def _changed(self, edit: Callable[[Table], None]) -> Table:
        while True:
            try:
                entry = await self._tables.get(_TABLE)
                before, revision = entry.value or b"{}", entry.revision or 0
            except KeyNotFoundError:
                before, revision = b"{}", 0
            table = Table(**json.loads(before), revision=revision)
            edit(table)
            after = json.dumps({"members": table.members, "holders": table.holders}, sort_keys=True).encode()
            if after != before:
                try:
                    table.revision = await self._tables.update(_TABLE, after, last=revision)
                except KeyWrongLastSequenceError:
                    continue
            return table
