"""Circuit breakers in a cluster. Every node counts every run, and any may open or close a breaker."""

import asyncio
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from loopstop_detection.orders import Order
from loopstop_detection.recent import Recent
from loopstop_detection.rules import Breaker
from loopstop_processor import audit
from loopstop_processor.breakers import NAME, Breakers, Key, Trial, key_of
from loopstop_processor.cluster.roster import SharedRoster
from loopstop_processor.cluster.tally import Tally
from loopstop_processor.errors import Unavailable
from loopstop_processor.journal import Sequel
from loopstop_processor.order_book import OrderBook

# With the session and the run. With neither, it says that the breaker has closed.
RunName = tuple[Key, str, str]
# When it was heard of, its process, and whether it was killed.
RunState = tuple[float, str, bool]

# A run that goes on is told of no more often than this.
_RETELL_SECONDS = 10.0
# An older kill has been weighed already, by whoever was there.
_FRESH_SECONDS = 30.0
_APPLY_SECONDS = 0.6
_REMEMBERED = 100_000


@dataclass(frozen=True)
class TrialAsked:
    order_id: str
    session: str
    at: datetime


class Trials:
    """Of the sessions that ask to be a breaker's trial, at whichever nodes, the first in the journal is."""

    def __init__(self, orders: OrderBook) -> None:
        self._orders = orders
        self._applying: dict[str, asyncio.Task[None]] = {}
        with orders.file.held() as db:
            db.execute("CREATE TABLE IF NOT EXISTS cluster_trials (order_id TEXT PRIMARY KEY, session TEXT)")
            known = dict(db.execute("SELECT order_id, session FROM cluster_trials").fetchall())
        self.by_order = {
            one.id: Trial(known[one.id], is_audited=True) for one in orders.standing() if one.id in known
        }
        orders.journal.handle(TrialAsked, self._on_asked)

    async def apply_for(self, order: Order, session: str) -> None:
        """For the event loop. It returns before an agent gives up, whether or not NATS has answered."""
        if order.id in self.by_order or order.waits(datetime.now(UTC)):
            return
        if order.id not in self._applying:
            self._applying[order.id] = asyncio.create_task(self._apply(order.id, session))
        await asyncio.wait([self._applying[order.id]], timeout=_APPLY_SECONDS)

    async def _apply(self, order_id: str, session: str) -> None:
        try:
            with suppress(Unavailable):
                await asyncio.to_thread(
                    self._orders.journal.commit, TrialAsked(order_id, session, datetime.now(UTC))
                )
        finally:
            del self._applying[order_id]

    def _on_asked(self, db: sqlite3.Connection, asked: TrialAsked) -> Sequel:
        if not db.execute(
            "INSERT OR IGNORE INTO cluster_trials VALUES (?, ?)", (asked.order_id, asked.session)
        ).rowcount:
            return None
        audit.write(
            db, "trial", NAME, f"session {asked.session} was let through", asked.order_id, at=asked.at
        )
        return lambda: self.by_order.update({asked.order_id: Trial(asked.session, is_audited=True)})


class SharedBreakers(Breakers):
    def __init__(
        self,
        rules: Callable[[str, str], Breaker],
        orders: OrderBook,
        roster: SharedRoster,
        trials: Trials,
        tally: Tally[RunName, RunState],
    ) -> None:
        self._opened: deque[Order] = deque()
        orders.listen(self._heard)
        super().__init__(rules, orders, roster)
        self._shared, self._tally, self._trials = roster, tally, trials.by_order
        self._told_at: Recent[RunName, float] = Recent(_REMEMBERED)
        self._closed_at: Recent[Key, float] = Recent(_REMEMBERED)

    def tend(self) -> None:
        is_whole = self._tally.is_current and not self._shared.absent()
        self._take_orders()
        for key, session in self._take_news():
            self._weigh_kill(key, session)
        # What is not known must not pass for a trial that went well.
        if is_whole:
            super().tend()

    def _weigh_kill(self, key: Key, session: str) -> None:
        self._take_orders()
        # Half of the past could hold the kills and lack the healthy runs.
        if self._tally.has_caught_up:
            super()._weigh_kill(key, session)

    def _count(self, key: Key, session: str, run: str, process: str, killed: bool, now: float) -> bool:
        is_news, name = super()._count(key, session, run, process, killed, now), (key, session, run)
        is_due = name not in self._told_at or now - self._told_at[name] > _RETELL_SECONDS
        # While a breaker is open, the others follow its trial call by call.
        if is_news or is_due or key in self._open:
            self._told_at[name], state = now, (time.time(), process, self._runs[key][session, run].killed)
            self._tally.note(name, lambda _: state)
        return is_news

    def _standing(self, key: Key) -> Order | None:
        self._take_orders()
        was_open = key in self._open
        if (order := super()._standing(key)) is None and was_open:
            self._closed_at[key] = now = time.time()
            self._tally.note((key, "", ""), lambda _: (now, "", False))
        return order

    def _heard(self, change: str, order: Order, _: str) -> None:
        if change == "order" and order.effect == "block":
            self._opened.append(order)

    def _take_orders(self) -> None:
        while self._opened:
            order = self._opened.popleft()
            if (before := self._open.get(key_of(order))) and before.id != order.id:
                self._trials.pop(before.id, None)
            self._open[key_of(order)] = order

    def _take_news(self) -> list[tuple[Key, str]]:
        """Returns the fresh kills. Several nodes may each have seen too few to open a breaker."""
        kills, offset = [], time.monotonic() - time.time()
        for (key, session, run), _, (at, process, killed) in self._tally.news():
            if not session:
                self._closed_at[key] = max(at, self._closed_at.get(key, 0))
                runs = self._runs.get(key, Recent(0))
                for name in [name for name, one in runs.items() if one.heard_at <= at + offset]:
                    del runs[name]
            elif at <= self._closed_at.get(key, 0):
                self._is_healthy[key, session] = not killed
            elif (
                super()._count(key, session, run, process, killed, at + offset)
                and time.time() - at < _FRESH_SECONDS
            ):
                kills.append((key, session))
        return kills
