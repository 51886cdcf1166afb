"""Which budgets per hour and day a policy sets for some work, and whose account each is held against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, get_args

from loopstop_detection.matches import Match
from loopstop_detection.orders import Order
from loopstop_detection.policy import Policy
from loopstop_detection.rules import Rules, SpendBudgets
from loopstop_detection.step import Step
from loopstop_detection.text import digest, printable
from loopstop_processor.spend_ledger import Period, Unit

Owner = Literal["user", "service"]

_KINDS: dict[str, tuple[Owner, Unit, Period]] = {
    f"budget_{owner}_{unit}_per_{period}": (owner, unit, period)
    for owner, unit, period in product(get_args(Owner), get_args(Unit), get_args(Period))
}
DETECTORS = frozenset(_KINDS)


@dataclass(slots=True, frozen=True)
class Budget:
    """One budget, and all that an order about it would reach. What it does not narrow is empty."""

    detector: str
    user: str
    service: str
    # As with every automatic order, the holders of one token cannot have those of another stopped.
    token: str

    @classmethod
    def of_order(cls, order: Order) -> "Budget":
        return cls(order.detector or "", order.match.user or "", order.match.service or "", order.token or "")

    @property
    def match(self) -> Match:
        return Match(user=self.user or None, service=self.service or None)


@dataclass(slots=True, frozen=True)
class Terms:
    account: str
    unit: Unit
    period: Period
    limit: float
    rules: Rules
    whom: str

    @property
    def message(self) -> str:
        dollars = f"${self.limit:,.2f}" if self.limit >= 0.01 else f"${self.limit:.10f}".rstrip("0")
        amount = dollars if self.unit == "dollars" else f"{self.limit:,} tokens"
        return f"{self.whom} used up its budget of {amount} {'an hour' if self.period == 'hour' else 'a day'}"


class SpendLimits:
    """Made anew for each policy."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        every = (policy, *policy.services.values())
        self._in_use = [name for name in _KINDS if any(_limit(rules, name) is not None for rules in every)]
        self._own_accounts = {
            service
            for service, override in policy.services.items()
            if override.budgets.user.model_fields_set & SpendBudgets.model_fields.keys()
        }
        # An order on a user alone would also reach a service that has its own terms.
        self._by_service = bool(self._own_accounts) or any(
            "mode" in override.model_fields_set or "action" in override.budgets.model_fields_set
            for override in policy.services.values()
        )

    def __bool__(self) -> bool:
        return bool(self._in_use)

    def on(self, step: Step) -> Iterator[tuple[Budget, Terms]]:
        for detector in self._in_use:
            budget = self.budget(detector, step)
            if terms := self.terms(budget):
                yield budget, terms

    def budget(self, detector: str, step: Step) -> Budget:
        budget = Budget(detector, "", step.service, step.token)
        if _KINDS[detector][0] == "service":
            return budget
        return replace(budget, user=step.user, service=step.service if self._by_service else "")

    def terms(self, budget: Budget) -> Terms | None:
        """None if this policy has no such budget."""
        owner, unit, period = _KINDS[budget.detector]
        rules = self.policy.rules(budget.service)
        limit = _limit(rules, budget.detector)
        if limit is None or rules.budgets.action == "off":
            return None
        if owner == "service":
            service, is_named = budget.service, bool(budget.service)
        else:
            service = budget.service if budget.service in self._own_accounts else ""
            is_named = bool(budget.user) and (bool(budget.service) or not self._by_service)
        if not is_named:
            return None
        parts = (("user", budget.user), ("service", service))
        whom = " in ".join(f"{kind} {printable(name, 60)}" for kind, name in parts if name)
        return Terms(f"{digest(budget.token, service, budget.user):016x}", unit, period, limit, rules, whom)


def _limit(rules: Rules, detector: str) -> float | None:
    owner, unit, period = _KINDS[detector]
    limit: float | None = getattr(getattr(rules.budgets, owner), f"{unit}_per_{period}")
    return limit
