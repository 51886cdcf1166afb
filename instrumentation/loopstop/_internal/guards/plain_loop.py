"""The engine, for a loop that is not traced."""

import itertools
import time

from loopstop._internal.content import as_text
from loopstop_detection.gains import Gains, State, score_in
from loopstop_detection.guards import Guarded
from loopstop_detection.policy import PRESETS, Policy
from loopstop_detection.session import Session
from loopstop_detection.stamps import Stamp
from loopstop_detection.step import Kind, Step
from loopstop_detection.text import canonical

_STAMP = Stamp(run="run", branch="loop", agent_path=(), stream="", sequence=0)


class PlainLoop:
    """Each method returns why to stop, or None."""

    def __init__(self, steps: int, retries: int, threshold: float) -> None:
        table = PRESETS["tight"].as_table()
        # An action is one step. Time is the guard's own to keep, and a slow action is no patient poll.
        table["budgets"]["run"] |= {
            "tool_calls": steps,
            "retries": retries,
            "same_tool": "off",
            "seconds": "off",
        }
        table["detectors"]["low_progress"]["under"] = threshold
        table["pacing"]["allowance_seconds"] = 0
        self._engine = Session(Policy.model_validate(table))
        self._threshold = threshold
        self._numbers = itertools.count(1)
        self._state = ""

    def action(self, action: object, retry: bool) -> str | None:
        step = self._step(Kind.TOOL)
        step.tool, step.state, step.error = "an action", self._state, retry
        step.arguments = None if retry else canonical(as_text(action)) or _described(action)
        return self._judge(step)

    def progress(self, before: object, after: object) -> str | None:
        gains, gain = Gains(), 0.0
        for value in (before, after):
            score = score_in(value)
            state = State.of(value) if score is None else None
            gain = gains.add([state] if score is None else [], score, self._threshold)
        step = self._step(Kind.PROGRESS)
        if gain >= self._threshold:
            # Back in an earlier state, the same action is a repeat again.
            self._state = str(state.signature) if state else step.span_id
        step.guarded = Guarded(progress=gain)
        return self._judge(step)

    def _step(self, kind: Kind) -> Step:
        number = next(self._numbers)
        # Two steps never share an instant, however coarse the clock.
        now = time.monotonic_ns() + number
        return Step("", str(number), "", now, now, kind, stamp=_STAMP)

    def _judge(self, step: Step) -> str | None:
        return next((finding.message for finding in self._engine.observe(step) if finding.stops), None)


def _described(action: object) -> str | None:
    """An action that is no JSON may still be plain data, as a set is, or a function."""
    if state := State.of(action):
        return str(state.signature)
    name = getattr(action, "__qualname__", "<")
    return None if "<" in name or getattr(action, "__self__", None) is not None else name
