"""Living with a span whose clock is wrong.

The engine has no clock of its own to check one by. So a leap of more than a week, within a call or between
two steps, is taken for a fault of the clock, and is not time that the agent spent.
"""

LEAP_NS = 7 * 86_400 * 10**9


def is_leap(from_ns: int, to_ns: int) -> bool:
    return abs(to_ns - from_ns) > LEAP_NS


def latest(so_far_ns: int, now_ns: int) -> int:
    """The later of the two, but a date far ahead does not stand for ever."""
    return so_far_ns if 0 < so_far_ns - now_ns <= LEAP_NS else now_ns
