"""What a detector is, and what it is shown."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal

from loopstop_detection.accounts import Accounts
from loopstop_detection.findings import Mark
from loopstop_detection.policy import Policy
from loopstop_detection.progress import Stall, Standing
from loopstop_detection.rules import Response, Rules
from loopstop_detection.step import CALLS, Kind, Step
from loopstop_detection.tension import tension
from loopstop_detection.text import printable
from loopstop_detection.usage import Streaks, Usage

Scope = Literal["branch", "team", "session"]


@dataclass(slots=True)
class Judged:
    """A step, with all that the engine knows once it has ended."""

    step: Step
    mark: Mark
    run: str
    # The model step that asked for this call. Calls with one attempt were decided on together.
    attempt: str
    last_of_attempt: bool
    depth: int
    rules: Rules
    in_branch: Standing
    in_team: Standing
    stall: Stall
    streaks: Streaks
    run_usage: Usage
    session_usage: Usage
    accounts: Accounts
    # The share that is gone of the run's or the session's nearest budget.
    budget_used: float

    @property
    def tension(self) -> float:
        return tension(self.stall.attempts.counted, self.streaks.outcomes.bit_count(), self.budget_used)


@dataclass(slots=True)
class Detection:
    message: str
    steps: Iterable[Mark]
    # Where these are not given, they are the detector's own name and the branch's last progress.
    name: str = ""
    last_progress: Mark | None = None
    other_runs: tuple[str, ...] = ()
    whole_session: bool = False


class Detector(ABC):
    """There is one for each thing that it `watches`.

    - A branch's lasts for one run, or until a gap.
    - A team's sees every branch, until a gap or a prompt from outside starts a run.
    - A session's lasts as long as the session.
    """

    # Also the name of its section under `[detectors]` in the policy.
    name: ClassVar[str]
    watches: ClassVar[Scope]
    # Detectors that name the shape of a stall share one finding: the first that fits.
    names_a_stall: ClassVar[bool] = False
    # The kinds of step that it is shown.
    sees: ClassVar[frozenset[Kind]] = CALLS | {Kind.DELEGATION}
    # Whether it can do without the steps that neither repeat nor reword an earlier one, which are most.
    only_stale: ClassVar[bool] = False

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @classmethod
    def is_among(cls, in_use: frozenset[str]) -> bool:
        return cls.name in in_use

    def action(self, rules: Rules) -> Response:
        action: Response = getattr(rules.detectors, self.name).action
        return "off" if rules.exempt else action

    @abstractmethod
    def observe(self, judged: Judged) -> Detection | None:
        """Called for every step that it sees, also where the action is off: those steps may be progress."""


def listed(names: Iterable[str]) -> str:
    *others, last = [printable(name, 60) for name in names]
    return f"{', '.join(others)} and {last}" if others else last
