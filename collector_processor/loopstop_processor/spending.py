"""Budgets per hour and day for a user or a service: counting calls, and the orders that follow.

Such an order is kept, pushed, listed and audited like any other. Releasing it grants the budget afresh.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from loopstop_detection.detectors.base import Detection
from loopstop_detection.findings import Action, Finding
from loopstop_detection.ordering import Gap
from loopstop_detection.orders import Order
from loopstop_detection.policy import Policy
from loopstop_detection.recent import Recent
from loopstop_detection.session import Session
from loopstop_detection.step import Kind, Step
from loopstop_detection.text import digest, printable
from loopstop_processor.errors import Unavailable
from loopstop_processor.order_book import OrderBook
from loopstop_processor.spend_ledger import SECONDS, SpendLedger
from loopstop_processor.spend_limits import DETECTORS, Budget, SpendLimits, Terms

SAVE_SECONDS = 5
# An order that has to go on is renewed this long before its end, so that nothing slips through between.
_RENEWAL_SECONDS = 2
_TOLD = 50_000


class _Warning(NamedTuple):
    finding: str
    limit: float
    until: float


class Spending:
    """For the pipeline's thread."""

    def __init__(
        self,
        policy: Callable[[], Policy],
        orders: OrderBook,
        clock: Callable[[], float] = time.time,
        ledger: SpendLedger | None = None,
    ) -> None:
        self._policy, self._orders, self._clock = policy, orders, clock
        self._ledger = ledger or SpendLedger(orders.file, clock())
        self._saved_at, self._owes_a_save = clock(), False
        self._known_limits: SpendLimits | None = None
        self._reviewed_under: SpendLimits | None = None
        self._given = {
            Budget.of_order(order): order for order in orders.standing() if order.detector in DETECTORS
        }
        self._released: deque[Order] = deque()
        self._warnings: Recent[int, _Warning] = Recent(_TOLD)
        self._unpriced: Recent[int, float] = Recent(_TOLD)
        orders.listen(self._heard)

    def observe(self, step: Step | Gap, session: Session) -> list[Finding]:
        """Show the step to its session, and count what that adds: for a second span of one call, nothing."""
        if isinstance(step, Gap) or step.kind is not Kind.MODEL or not self._limits():
            return session.observe(step)
        usage = session.judge.usage
        tokens, dollars = usage.tokens, usage.spend.total()
        findings = session.observe(step)
        if usage.tokens > tokens:
            findings += self._count(step, session, usage.tokens - tokens, usage.spend.total() - dollars)
        return findings

    def enforce(self, detector: str, step: Step) -> None:
        """Give the order that a finding of `observe` calls for. Raises Unavailable."""
        budget = self._limits().budget(detector, step)
        terms, now = self._limits().terms(budget), self._clock()
        if terms and not self._is_ordered(budget) and (until := self._over_until(terms, now)):
            # After a crash, an order whose account was not saved would be released as needless.
            try:
                self._save()
            except Unavailable:
                self._owes_a_save = True
            self._give(budget, terms, until - now)

    def tend(self) -> None:
        """Follow releases, the policy and the time. Raises Unavailable, and then catches up next time."""
        limits, now = self._limits(), self._clock()
        while self._released:
            order = self._released.popleft()
            # Our own releases are of orders that are no longer in here.
            if (given := self._given.get(budget := Budget.of_order(order))) and given.id == order.id:
                del self._given[budget]
                if terms := limits.terms(budget):
                    self._ledger.clear(terms.account, terms.period)
                self._reviewed_under, self._saved_at = None, 0
        for budget, order in list(self._given.items()):
            if limits is not self._reviewed_under or _end_of(order) - now < _RENEWAL_SECONDS:
                self._review(budget, order, limits.terms(budget), now)
        self._reviewed_under = limits
        if abs(now - self._saved_at) >= SAVE_SECONDS or (self._owes_a_save and not self._orders.log.backlog):
            self._save()

    def close(self) -> None:
        """Raises Unavailable."""
        self.tend()
        self._save()

    def _save(self) -> None:
        self._saved_at = self._clock()
        self._ledger.save(self._saved_at)
        self._owes_a_save = False

    def _count(self, step: Step, session: Session, tokens: int, dollars: float) -> Iterator[Finding]:
        budgets, now = list(self._limits().on(step)), self._clock()
        counts_in = {
            account: self._ledger.add(account, step.end_ns / 1e9, tokens, dollars, now)
            for account in {terms.account for _, terms in budgets}
        }
        for budget, terms in budgets:
            if terms.period not in counts_in[terms.account]:
                continue
            if terms.unit == "dollars" and step.model in session.judge.usage.spend.unpriced:
                yield from self._tell_unpriced(step, session, now)
            if not self._is_ordered(budget) and self._over_until(terms, now):
                yield self._finding(budget, terms, step, session, now)

    def _review(self, budget: Budget, order: Order, terms: Terms | None, now: float) -> None:
        left = _end_of(order) - now
        until = self._over_until(terms, now) if terms and _stops(terms) else None
        if terms and until:
            is_changed = (order.reason, order.effect) != (terms.message, _action(terms))
            # Calls that were under way, or exempt, may have added to the account since.
            must_go_on = left < _RENEWAL_SECONDS < until - _end_of(order) and not _resumes(terms)
            if is_changed or must_go_on:
                self._give(budget, terms, until - now)
                if left > 0:
                    self._orders.release(order.id, order.author, "another order takes its place")
                return
        if left <= 0:
            del self._given[budget]
        elif not until:
            self._orders.release(order.id, order.author, "the budget no longer calls for it")
            del self._given[budget]

    def _give(self, budget: Budget, terms: Terms, seconds: float) -> None:
        pauses, pause = _action(terms) == "pause", terms.rules.pause
        self._given[budget] = self._orders.issue(
            budget.match,
            terms.message,
            f"detector:{budget.detector}",
            min(seconds, pause.seconds) if _resumes(terms) else seconds,
            effect="pause" if pauses else "kill",
            detector=budget.detector,
            waits_seconds=min(seconds + 1, pause.seconds) if pauses else None,
            token=budget.token or None,
            replaces=self._given[budget].id if budget in self._given else "",
        )
        self._warnings.pop(hash(budget), None)

    def _is_ordered(self, budget: Budget) -> bool:
        """An order that was released counts until `tend` has cleared its account, or it would be back."""
        return budget in self._given and self._clock() < _end_of(self._given[budget])

    def _over_until(self, terms: Terms, now: float) -> float | None:
        return self._ledger.windows(terms.account)[terms.period].over_until(terms.unit, terms.limit, now)

    def _finding(self, budget: Budget, terms: Terms, step: Step, session: Session, now: float) -> Finding:
        # Where no order follows, every call finds the same. Under one id, it is told once a period.
        told = self._warnings.get(hash(budget))
        if told is None or told.limit != terms.limit or told.until <= now:
            name = f"{digest(budget.detector, step.trace_id, step.span_id):016x}"
            told = self._warnings[hash(budget)] = _Warning(name, terms.limit, now + SECONDS[terms.period])
        detection = Detection(terms.message, [session.judge.mark(step)], budget.detector, whole_session=True)
        finding = session.judge.finding(detection, Action(_action(terms)), session.run, terms.rules)
        observes = "observe" in (terms.rules.mode, self._policy().rules(step.service, step.agent).mode)
        return finding.model_copy(update={"id": told.finding, "mode": "observe" if observes else "enforce"})

    def _tell_unpriced(self, step: Step, session: Session, now: float) -> Iterator[Finding]:
        key = digest(step.service, step.model)
        if self._unpriced.get(key, 0) <= now:
            self._unpriced[key] = now + SECONDS["day"]
            message = (
                f"{printable(step.model, 60) or 'a model with no name'} has no price, so budgets in dollars "
                "leave its calls out: give it one under [prices], or set a budget in tokens"
            )
            detection = Detection(message, [session.judge.mark(step)], "unpriced_model")
            finding = session.judge.finding(detection, Action.WARN, session.run, self._policy())
            yield finding.model_copy(update={"id": f"{digest(finding.id, step.span_id):016x}"})

    def _limits(self) -> SpendLimits:
        policy = self._policy()
        if self._known_limits is None or self._known_limits.policy is not policy:
            self._known_limits = SpendLimits(policy)
        return self._known_limits

    def _heard(self, change: str, order: Order, _: str) -> None:
        if change == "release" and order.detector in DETECTORS:
            self._released.append(order)


def _action(terms: Terms) -> str:
    return terms.rules.budgets.action


def _stops(terms: Terms) -> bool:
    return terms.rules.mode == "enforce" and _action(terms) != "warn"


def _resumes(terms: Terms) -> bool:
    return _action(terms) == "pause" and terms.rules.pause.then == "resume"


def _end_of(order: Order) -> float:
    assert order.expires_at
    return order.expires_at.timestamp()
