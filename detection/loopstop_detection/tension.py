"""One number from 0 to 1 for how much trouble a run is in."""

_STALE_FOR_FULL = 5
_FAILURES_FOR_FULL = 5


def tension(stale_attempts: int, recent_failures: int, budget_used: float) -> float:
    """No one cause reaches 0.7 by itself: a run that is only long, or only unlucky, stays below."""
    stale = min(1, stale_attempts / _STALE_FOR_FULL)
    errors = min(1, recent_failures / _FAILURES_FOR_FULL)
    return round(0.5 * stale + 0.2 * errors + 0.3 * min(1, budget_used), 3)
