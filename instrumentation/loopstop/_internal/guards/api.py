"""The guards that `import loopstop` shows. What they need is imported when they are first used."""

import math
import os
import time
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Literal, TypeVar

from loopstop._internal import lifecycle
from loopstop._internal.errors import shielded

if TYPE_CHECKING:
    from loopstop._internal.guards.plain_loop import PlainLoop
    from loopstop_detection.policy import Policy
    from loopstop_detection.rules import Rules

T = TypeVar("T")


def report_progress(state: object = None, *, score: float | None = None) -> None:
    """Say how far the work has come, from inside a tool or between steps.

    Progress is a new key in `state`, a value that changed significantly, or a `score` that gained at least
    the policy's threshold. It spares a repeated call. Between steps, this raises AgentKilled after a kill.
    """
    if lifecycle.is_disabled():
        return
    if state is None and score is None:
        raise TypeError("report_progress() needs a state or a score")
    from loopstop._internal.guards.reports import report
    from loopstop_detection.gains import score_in

    if score is not None and score_in(score) is None:
        raise TypeError(f"the score must be a number, not {type(score).__name__}")
    if score is None and (score := score_in(state)) is not None:
        state = None
    with shielded("noting progress"):
        report(lifecycle.runtime(), state, score_in(score))


def sanitise(output: T, *, policy: str | os.PathLike[str] | None = None) -> T:
    """A tool's output, with `[LOOP_PATTERN_REMOVED]` for each phrase that tells an agent to go round again.

    It keeps its type, JSON stays valid, and `output` itself is not changed. `policy` adds its own phrases,
    and is by default the one in use.
    """
    if lifecycle.is_disabled():
        return output
    from loopstop_detection.sanitiser import Sanitiser

    _, rules = _rules_here(policy)
    with shielded("sanitising a tool's result"):
        return Sanitiser(rules.detectors.hint.phrases).value(output)
    return output


def prompt_rules(
    language: Literal["en", "fr", "zh"] | None = None, *, policy: str | os.PathLike[str] | None = None
) -> str:
    """Rules against loops, for a system prompt. By default, from the policy in use and in its language."""
    if lifecycle.is_disabled():
        return ""
    from loopstop_detection import instructions

    if language is not None and language not in instructions.WORDINGS:
        raise ValueError(f"language must be one of {', '.join(instructions.WORDINGS)}, not {language!r}")
    whole, rules = _rules_here(policy)
    return instructions.prompt_rules(whole, rules, language or rules.guards.language)


def _rules_here(name_or_file: str | os.PathLike[str] | None) -> "tuple[Policy, Rules]":
    from loopstop._internal.belonging import current_scope
    from loopstop._internal.settings import load_policy

    settings, scope = lifecycle.settings(), current_scope.get()
    policy = settings.policy if name_or_file is None else load_policy(name_or_file)
    agent = scope.agent_path[-1] if scope and scope.agent_path else settings.service
    return policy, policy.rules(settings.service, agent)


@dataclass(eq=False)
class AntiInfiniteLoop:
    """A guard for one plain loop, on the numbers of the `tight` policy.

    It needs no `init()` and sends nothing. Its time runs from when it is made. When a method says stop,
    `reason` says why.
    """

    __module__ = "loopstop"

    max_steps: int = 10
    max_retries: int = 3
    max_time_seconds: float = 300
    progress_threshold: float = 0.1

    def __post_init__(self) -> None:
        self.reason: str | None = None
        self._began = time.monotonic()
        self._made: tuple[tuple[int, int, float], PlainLoop] | None = None
        self._check_limits()

    def track_action(self, action: object, *, retry: bool = False) -> bool:
        """Call before each action. True to go on.

        False for one of the last five actions with no progress since, or when steps or time are used up. Say
        `retry` when the last action failed and this tries it again, which may be done `max_retries` times.
        """
        if lifecycle.is_disabled():
            return True
        return not self.time_exceeded() and self._goes_on(self._loop().action(action, retry))

    def check_progress(self, before: object, after: object) -> bool:
        """True to go on. Takes two scores or two states, so copy a state that the action changes in place."""
        return lifecycle.is_disabled() or self._goes_on(self._loop().progress(before, after))

    def time_exceeded(self) -> bool:
        """True to stop."""
        if lifecycle.is_disabled() or time.monotonic() - self._began < self.max_time_seconds:
            return False
        self.reason = f"the run used up its budget of {self.max_time_seconds:g} seconds"
        return True

    def _goes_on(self, reason: str | None) -> bool:
        self.reason = reason or self.reason
        return reason is None

    def _loop(self) -> "PlainLoop":
        from loopstop._internal.guards.plain_loop import PlainLoop

        limits = (self.max_steps, self.max_retries, self.progress_threshold)
        # A limit that is set later counts from then on.
        if self._made is None or self._made[0] != limits:
            self._check_limits()
            self._made = (limits, PlainLoop(*limits))
        return self._made[1]

    def _check_limits(self) -> None:
        for name in ("max_steps", "max_retries"):
            if type(value := getattr(self, name)) is not int or value < 0:
                raise ValueError(f"{name} must be a whole number from 0 up, not {value!r}")
        if not isinstance(seconds := self.max_time_seconds, Real) or not 0 <= seconds <= math.inf:
            raise ValueError(f"max_time_seconds must be a number from 0 up, not {seconds!r}")
        if not isinstance(threshold := self.progress_threshold, Real) or not 0 < threshold <= 1:
            raise ValueError(f"progress_threshold must be above 0 and at most 1, not {threshold!r}")
