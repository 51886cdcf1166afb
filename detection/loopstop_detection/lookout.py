"""Seeing a kill coming, in time to warn the model: a second engine, whose limits are a little lower."""

import copy
from typing import Any, Literal

from loopstop_detection.policy import OVERRIDES, Policy
from loopstop_detection.recent import Recent
from loopstop_detection.session import Session
from loopstop_detection.step import Kind, Step

Danger = Literal["loop", "budget"]

_ROUNDS = ("times", "steps", "batch_steps", "failures", "laps", "handoffs")
_LEAST = {"calls": 2, "calls_per_minute": 1, "tries": 1}
_COUNTED_BUDGETS = ("steps", "tool_calls", "same_tool", "retries")
_MEASURED_BUDGETS = ("seconds", "tokens", "dollars")
_SHARE = 0.8

_made: Recent[str, Policy] = Recent(4)


class Lookout:
    def __init__(self, policy: Policy) -> None:
        self._engine = Session(_early(policy))
        self._threshold = policy.detectors.low_progress.under

    def follow(self, policy: Policy) -> None:
        self._engine.follow(_early(policy))
        self._threshold = policy.detectors.low_progress.under

    def after(self, step: Step, before: Danger | None) -> Danger | None:
        """What its branch is to be warned of in its next request. `before` is what that was until now."""
        # The engine writes on a step.
        findings = [one for one in self._engine.observe(copy.copy(step)) if one.mode == "enforce"]
        if findings:
            return "budget" if any(one.detector.startswith("budget_") for one in findings) else "loop"
        was_told = step.kind is Kind.MODEL and not step.error
        got_out = before == "loop" and (step.guarded.progress or 0) >= self._threshold
        return None if was_told or got_out else before


def _early(policy: Policy) -> Policy:
    if (early := _made.get(policy.hash)) is None:
        table = policy.as_table()
        for rules in (table, *(one for kind in OVERRIDES for one in table.get(kind, {}).values())):
            _lower(rules)
        early = _made[policy.hash] = Policy.model_validate(table)
    return early


def _lower(rules: dict[str, Any]) -> None:
    budgets = rules.get("budgets", {})
    for section in (*rules.get("detectors", {}).values(), budgets):
        if "action" in section:
            # A warning leaves the count running, so it is found again at each step until there is progress.
            section["action"] = "warn" if section["action"] in ("kill", "pause") else "off"
        for key, value in section.items():
            if key in _ROUNDS:
                section[key] = max(2, value - 2)
            elif key in _LEAST:
                section[key] = max(_LEAST[key], int(value * _SHARE))
            elif key == "over":
                section[key] = value * _SHARE
    for limits in (budgets.get("run", {}), budgets.get("session", {})):
        for key, value in limits.items():
            if value != "off" and key in _COUNTED_BUDGETS:
                limits[key] = max(min(value, 1), value - 1)
            elif value != "off" and key in _MEASURED_BUDGETS:
                limits[key] = type(value)(value * _SHARE)
