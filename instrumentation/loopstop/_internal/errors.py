"""The deliberate stop, and the shield that keeps every other failure of ours from the host."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loopstop_detection.findings import Finding
    from loopstop_detection.orders import Order

logger = logging.getLogger("loopstop")

_BUDGET = "budget_"
_told: set[str] = set()


class AgentKilled(Exception):
    """Loopstop refused a model request or a tool call. `str()` of it is one sentence that says why.

    `finding` is set when this process saw a loop, and `order` when the server told it to stop.
    """

    __module__ = "loopstop"

    def __init__(
        self,
        reason: str,
        *,
        session_id: str = "",
        finding: "Finding | None" = None,
        order: "Order | None" = None,
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.session_id = session_id
        self.finding = finding
        self.order = order

    def __str__(self) -> str:
        end = "" if self.reason.endswith((".", "!", "?")) else "."
        return f"Loopstop stopped this agent: {self.reason}{end}"


class BudgetExceeded(AgentKilled):
    """The kill came from a budget of the policy."""

    __module__ = "loopstop"

    @property
    def limit(self) -> str:
        """The budget's key in the policy, such as `steps` or `dollars`."""
        cause = self.finding or self.order
        return (cause.detector or "").removeprefix(_BUDGET) if cause else ""


class RateLimited(Exception):
    """A tool's rate limit turned this call away. It is no kill: try again after `retry_after` seconds."""

    __module__ = "loopstop"

    def __init__(self, tool: str, retry_after: float) -> None:
        super().__init__(tool, retry_after)
        self.tool = tool
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.tool} is rate limited. Back off for {math.ceil(self.retry_after * 10) / 10:g} seconds."


def kill_for(cause: "Finding | Order") -> type[AgentKilled]:
    return BudgetExceeded if (cause.detector or "").startswith(_BUDGET) else AgentKilled


class Unwind(BaseException):
    """Passes the `except Exception` of a framework, or of an agent that swallows AgentKilled without end."""

    def __init__(self, killed: AgentKilled) -> None:
        super().__init__(killed)
        self.killed = killed


def kill_within(error: BaseException | None) -> AgentKilled | None:
    """The kill that this exception is, if it is nothing else."""
    if isinstance(error, BaseExceptionGroup):
        kills = [kill_within(inner) for inner in error.exceptions]
        return kills[0] if all(kills) else None
    if isinstance(error, Unwind):
        return error.killed
    return error if isinstance(error, AgentKilled) else None


def warn_once(topic: str, message: str, with_traceback: bool = False) -> None:
    if topic not in _told:
        _told.add(topic)
        logger.warning("%s", message, exc_info=with_traceback)


@contextmanager
def shielded(doing: str) -> Iterator[None]:
    """A fault of ours is logged once and goes no further. Our own tests have it raised instead."""
    try:
        yield
    except AgentKilled:
        raise
    except Exception:
        if os.environ.get("LOOPSTOP_RAISE_FAULTS"):
            raise
        warn_once(doing, f"Loopstop failed while {doing}. The agent goes on.", with_traceback=True)
