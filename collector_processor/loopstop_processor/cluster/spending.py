"""Budgets per hour and day in a cluster. Every node has every account, and any may give its order."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from loopstop_detection.findings import Finding
from loopstop_detection.orders import Order
from loopstop_detection.policy import Policy
from loopstop_detection.recent import Recent
from loopstop_detection.session import Session
from loopstop_detection.step import Step
from loopstop_processor.cluster.tally import Tally
from loopstop_processor.control_file import ControlFile
from loopstop_processor.order_book import OrderBook
from loopstop_processor.spend_ledger import MAX_ACCOUNTS, SECONDS, Period, SpendLedger, Window, slice_of
from loopstop_processor.spend_limits import DETECTORS, Budget, Terms
from loopstop_processor.spending import Spending

# The account, the period, the start of the slice and the grant that it counts against.
Slice = tuple[str, Period, float, float]
# Tokens and dollars.
Amount = tuple[float, float]

# An order lasts a day at most, and so does what was spent before its release.
GRANT_SECONDS = 2 * SECONDS["day"]


class _SharedLedger(SpendLedger):
    """A release grants a budget afresh, and nodes hear of it at different moments. So each amount names its
    grant, by the time of the order that was released, and only those of the latest grant count.
    """

    def __init__(self, file: ControlFile, tally: Tally[Slice, Amount]) -> None:
        super().__init__(file, time.time())
        self._tally = tally
        self._grants: Recent[tuple[str, Period], float] = Recent(MAX_ACCOUNTS)
        # What this server had counted before it was a node.
        with file.held() as db, db:
            db.execute("DELETE FROM spend")
        for account, windows in self._accounts.items():
            for period, window in windows.items():
                for place in range(0, len(window.cells), 3):
                    self._tell(account, period, *window.cells[place : place + 3])

    def add(self, account: str, at: float, tokens: float, dollars: float, now: float) -> list[Period]:
        self.take_news()
        periods = super().add(account, at, tokens, dollars, now)
        for period in periods:
            self._tell(account, period, slice_of(min(at, now), period), tokens, dollars)
        return periods

    def grant(self, account: str, period: Period, grant: float) -> None:
        if self._is_latest(account, period, grant):
            self._tell(account, period, 0, 0, 0)

    def save(self, now: float) -> None:
        self._tally.write()

    def take_news(self) -> None:
        for (account, period, start, grant), before, amount in self._tally.news():
            if self._is_latest(account, period, grant):
                tokens, dollars = before or (0, 0)
                self.windows(account)[period].add(start, amount[0] - tokens, amount[1] - dollars, time.time())

    def _is_latest(self, account: str, period: Period, grant: float) -> bool:
        grant, known = _lasting(grant), _lasting(self._grants.get((account, period), 0))
        if grant > known:
            self._grants[account, period], self.windows(account)[period] = grant, Window(period)
        return grant >= known

    def _tell(self, account: str, period: Period, start: float, tokens: float, dollars: float) -> None:
        grant = _lasting(self._grants.get((account, period), 0))
        self._tally.note((account, period, start, grant), partial(_sum, (tokens, dollars)))


class SharedSpending(Spending):
    def __init__(self, policy: Callable[[], Policy], orders: OrderBook, tally: Tally[Slice, Amount]) -> None:
        self._tally, self._shared = tally, _SharedLedger(orders.file, tally)
        self._changes: deque[tuple[str, Order, str]] = deque()
        super().__init__(policy, orders, ledger=self._shared)
        # One may have come between reading the orders and listening.
        self._changes.extendleft(("order", one, "") for one in orders.standing() if one.detector in DETECTORS)

    def tend(self) -> None:
        is_current = self._tally.is_current
        self._shared.take_news()
        self._take_changes()
        if is_current:
            # The tally saves itself, on a thread that no span waits for.
            self._saved_at = self._clock()
            super().tend()

    def _count(self, step: Step, session: Session, tokens: int, dollars: float) -> Iterator[Finding]:
        self._take_changes()
        return super()._count(step, session, tokens, dollars)

    def _review(self, budget: Budget, order: Order, terms: Terms | None, now: float) -> None:
        if terms and self._orders.stands(order) and not self._over_until(terms, now):
            # The node that gave the order had written its counts by then. They may not have been read.
            self._tally.look()
            self._shared.take_news()
        super()._review(budget, order, terms, now)

    def _heard(self, change: str, order: Order, author: str) -> None:
        if order.detector in DETECTORS:
            self._changes.append((change, order, author))

    def _take_changes(self) -> None:
        while self._changes:
            change, order, author = self._changes.popleft()
            budget = Budget.of_order(order)
            if change == "order":
                self._given[budget] = order
                continue
            if (given := self._given.get(budget)) and given.id == order.id:
                del self._given[budget]
            if author != order.author and (terms := self._limits().terms(budget)):
                self._shared.grant(terms.account, terms.period, order.created_at.timestamp())
                self._reviewed_under = None


def _lasting(grant: float) -> float:
    return grant if time.time() - grant < GRANT_SECONDS else 0


def _sum(more: Amount, before: Amount | None) -> Amount:
    return (before[0] + more[0], before[1] + more[1]) if before else more
