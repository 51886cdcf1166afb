"""Whose work the calling code is doing, and for how long a thread or a child does its starter's.

Every Python under `loopstop run` loads this, so it imports nothing heavy.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from loopstop._internal.conversations import Conversation, Scope

# Time enough for a child to import its framework. What first stirs later than this was waiting for a job.
FIRST_WORK_SECONDS = 60


@dataclass(eq=False)
class Loan:
    """A scope in the hands of a thread or a child, which may be a sub-agent or may be everybody's worker.

    Its first piece of work is the lender's, and so is all that it starts while the lender is at work.
    """

    scope: "Scope"
    lender_is_at_work: Callable[[], bool]
    used: bool = False
    began: float = field(default_factory=time.monotonic)

    def has_lapsed(self) -> bool:
        is_first = not self.used and time.monotonic() - self.began < FIRST_WORK_SECONDS
        return not is_first and not self.lender_is_at_work()


current_scope: ContextVar["Scope | None"] = ContextVar("loopstop_scope", default=None)
latest_conversation: ContextVar["Conversation | None"] = ContextVar("loopstop_conversation", default=None)
# Where a framework's model is at work, the calls that are traced inside it are listed here.
traced_within: ContextVar["list[None] | None"] = ContextVar("loopstop_traced_within", default=None)
_loan: ContextVar[Loan | None] = ContextVar("loopstop_loan", default=None)


class Belonging(NamedTuple):
    """All of our context variables, and none of the host's. With no values, it is nobody's work."""

    scope: "Scope | None" = None
    latest: "Conversation | None" = None
    traced: "list[None] | None" = None
    loan: Loan | None = None

    @classmethod
    def here(cls) -> "Belonging":
        return cls(current_scope.get(), latest_conversation.get(), traced_within.get(), _loan.get())

    def lent(self) -> "Belonging":
        return self._replace(loan=Loan(self.scope, self.scope.is_at_work) if self.scope else None)

    def enter(self) -> None:
        current_scope.set(self.scope)
        latest_conversation.set(self.latest)
        traced_within.set(self.traced)
        _loan.set(self.loan)

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer = Belonging.here()
        self.enter()
        try:
            yield
        finally:
            outer.enter()


def leave_lapsed_loan() -> bool:
    """Called where new work may begin. Returns whether that work is no longer the lender's."""
    loan, latest = _loan.get(), latest_conversation.get()
    if loan is None or current_scope.get() is not loan.scope or not loan.has_lapsed():
        return False
    if latest and latest.loan is loan and +latest.awaited and not latest.refusals:
        return False  # A tool of the borrower's own conversation is running.
    Belonging(loan=loan).enter()
    return True


def use_loan() -> Loan | None:
    """Called when new work has begun."""
    if loan := _loan.get():
        loan.used = True
    return loan
