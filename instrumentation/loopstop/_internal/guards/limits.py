"""A tool's rate limit, as its decorator gives it."""

import math
from typing import Literal, NamedTuple


class Limit(NamedTuple):
    calls: int
    seconds: float
    action: Literal["wait", "raise"]
    shared: bool = False
    # Of a shared limit: what this process allows itself while the server is away.
    local_calls: int | None = None


def checked_limit(
    calls: int | None, seconds: float | None, action: Literal["wait", "raise"] | None, shared: bool
) -> Limit | None:
    if calls is None:
        if seconds is not None or action is not None:
            raise ValueError("per_seconds and on_limit need max_calls")
        if shared:
            raise ValueError("shared needs max_calls")
        return None
    if isinstance(calls, bool) or not isinstance(calls, int) or calls < 1:
        raise ValueError(f"max_calls must be a whole number from 1 up, not {calls!r}")
    seconds = 60 if seconds is None else seconds
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(f"per_seconds must be a number above 0, not {seconds!r}")
    if action not in (None, "wait", "raise"):
        raise ValueError(f"on_limit must be 'wait' or 'raise', not {action!r}")
    if not isinstance(shared, bool):
        raise ValueError(f"shared must be True or False, not {shared!r}")
    return Limit(calls, seconds, action or "wait", shared)
