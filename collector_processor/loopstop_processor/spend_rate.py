"""What the whole fleet has spent lately, for the dashboard."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from loopstop_detection.rules import Price
from loopstop_detection.step import Step
from loopstop_detection.usage import Usage

SLOT_SECONDS = 10
SLOTS = 90
# Older spans are history being sent again. This leaves room for a clock that is wrong.
_HISTORY_SECONDS = 3600


@dataclass(frozen=True)
class Rate:
    tokens_a_minute: int
    dollars_a_minute: float
    has_unpriced: bool
    # Tokens in each slot, the oldest first.
    slots: list[int]


class SpendRate:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots: deque[tuple[int, Usage]] = deque(maxlen=SLOTS)

    def add(self, step: Step, prices: Mapping[str, Price]) -> None:
        now = time.time()
        if now - step.end_ns / 1e9 > _HISTORY_SECONDS:
            return
        with self._lock:
            if not self._slots or self._slots[-1][0] != now // SLOT_SECONDS:
                self._slots.append((int(now // SLOT_SECONDS), Usage(prices)))
            self._slots[-1][1].add_tokens(step)

    def read(self) -> Rate:
        """The rates are of the last 50 to 60 seconds."""
        now = time.time()
        latest = int(now // SLOT_SECONDS)
        first = latest - 60 // SLOT_SECONDS + 1
        scale = 60 / (now - first * SLOT_SECONDS)
        with self._lock:
            tokens = {slot: usage.tokens for slot, usage in self._slots}
            last_minute = [usage for slot, usage in self._slots if slot >= first]
            dollars = sum(usage.spend.total() for usage in last_minute)
            return Rate(
                round(scale * sum(usage.tokens for usage in last_minute)),
                scale * dollars,
                any(usage.spend.unpriced for usage in last_minute),
                [tokens.get(slot, 0) for slot in range(latest - SLOTS + 1, latest + 1)],
            )
