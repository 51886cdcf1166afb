"""Whose work the calling code is doing, and for how long a thread or a child does its starter's.

Every Python under `loopstop run` loads this, so it imports nothing heavy.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from loopstop._internal.carriers.lenders import Sign
from loopstop._internal.carriers.parcel import LENDER, Parcel

if TYPE_CHECKING:
    from loopstop._internal.work import Conversation, Scope

# Time enough for a child to import its framework. What first stirs later than this was waiting for a job.
FIRST_WORK_SECONDS = 60


@dataclass(eq=False)
class Loan:
    """A scope in the hands of a thread or a child, which may be a sub-agent or may be everybody's worker.

    Its first piece of work is the lender's, and so is all that it starts while the lender is at work.
    """

    scope: "Scope | Parcel"
    lender_is_at_work: Callable[[], bool]
    used: bool = False
    passed_on: bool = False
    began: float = field(default_factory=time.monotonic)

    def has_lapsed(self) -> bool:
        is_first = not self.used and time.monotonic() - self.began < FIRST_WORK_SECONDS
        return not is_first and not self.lender_is_at_work()


# The session that this process was started in holds wherever nothing else has been said.
INHERITED = Parcel.inherited()
_INHERITED_LOAN = Loan(INHERITED, Sign(os.environ.get(LENDER, ""))) if INHERITED else None

_scope: ContextVar["Scope | Parcel | None"] = ContextVar("loopstop_scope", default=INHERITED)
_loan: ContextVar[Loan | None] = ContextVar("loopstop_loan", default=_INHERITED_LOAN)
_in_request: ContextVar[bool] = ContextVar("loopstop_in_request", default=False)
latest_conversation: ContextVar["Conversation | None"] = ContextVar("loopstop_conversation", default=None)
# Where a framework's model is at work, the calls that are traced inside it are listed here.
traced_within: ContextVar["list[None] | None"] = ContextVar("loopstop_traced_within", default=None)


class _CurrentScope:
    def get(self) -> "Scope | None":
        scope = _scope.get()
        return scope.open() if isinstance(scope, Parcel) else scope

    def set(self, scope: "Scope | None") -> None:
        _scope.set(scope)


current_scope = _CurrentScope()


def is_left_elsewhere(scope: "Scope | None", error: BaseException | None) -> bool:
    """An abandoned generator is closed wherever it is collected, which may be in another session's work."""
    return isinstance(error, GeneratorExit) and _scope.get() is not scope


class Belonging(NamedTuple):
    """All of our context variables, and none of the host's. With no values, it is nobody's work."""

    scope: "Scope | Parcel | None" = None
    latest: "Conversation | None" = None
    traced: "list[None] | None" = None
    loan: Loan | None = None
    # Whether this context began with a web request, so that all that has happened in it is one job.
    in_request: bool = False

    @classmethod
    def here(cls) -> "Belonging":
        return cls(
            _scope.get(), latest_conversation.get(), traced_within.get(), _loan.get(), _in_request.get()
        )

    def is_borrowed(self) -> bool:
        if self.loan is None or self.scope is None:
            return False
        lent = self.loan.scope
        return self.scope is lent or (isinstance(lent, Parcel) and self.scope is lent.opened)

    def lent(self) -> "Belonging":
        loan = self.loan if self.is_borrowed() else None
        if self.scope and loan is None:
            loan = Loan(self.scope, self.scope.is_at_work)
        return self._replace(loan=loan, in_request=False)

    def enter(self) -> None:
        _scope.set(self.scope)
        latest_conversation.set(self.latest)
        traced_within.set(self.traced)
        _loan.set(self.loan)
        _in_request.set(self.in_request)

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer = Belonging.here()
        self.enter()
        try:
            yield
        finally:
            outer.enter()


def leave_lapsed_loan(at_once: bool = False) -> bool:
    """Called where new work may begin. Returns whether that work is no longer the lender's."""
    if (loan := _loan_in_doubt()) and (at_once or loan.has_lapsed()):
        Belonging(loan=loan).enter()
        return True
    return False


def use_loan() -> Loan | None:
    """Called when new work has begun."""
    if loan := _loan.get():
        loan.used = True
    return loan


def may_pass_on() -> bool:
    """Called for a request or a child, which may be a worker's whole job or one step of a sub-agent's."""
    if loan := _loan_in_doubt():
        if loan.passed_on and not loan.lender_is_at_work():
            return False
        loan.passed_on = True
    return True


def _loan_in_doubt() -> Loan | None:
    """There is no doubt in a block of the borrower's own, or in a tool that its conversation asked for."""
    if _loan.get() is None or not (here := Belonging.here()).is_borrowed():
        return None
    latest = here.latest
    is_in_tool = latest and latest.loan is here.loan and latest.is_running_tools()
    return None if is_in_tool else here.loan
