"""The presets, as what each changes in the defaults."""

from collections.abc import Mapping
from typing import Any

CHANGES: Mapping[str, dict[str, Any]] = {
    "default": {},
    "strict": {
        "detectors": {
            "recent_call": {"action": "kill", "window": 20},
            "burst": {"action": "kill", "calls_per_minute": 10},
            # Below the budget of steps, or that would always come first.
            "fan_out": {"action": "pause", "calls": 20},
        },
        "budgets": {
            "run": {
                "steps": 25,
                "tool_calls": 50,
                "same_tool": 5,
                "seconds": 300,
                "dollars": 1,
                "tokens": 200_000,
                "depth": 5,
            },
            "user": {"sessions": 3},
        },
        "breaker": {"share": 0},
        "guards": {"sanitise": True},
    },
    "tight": {
        "detectors": {
            "repeat": {"times": 6},
            "recent_call": {"action": "kill", "window": 5},
            "low_progress": {"action": "kill", "under": 0.1},
            "tension": {"action": "kill", "over": 0.7},
        },
        "budgets": {"run": {"retries": 3, "steps": 10, "seconds": 300}},
        "breaker": {"share": 0},
    },
}
