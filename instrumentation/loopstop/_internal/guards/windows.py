"""Where rate limits are counted."""

import threading
import time
from collections import deque

from loopstop_detection.recent import Recent

_TOOLS = 4096


class Windows:
    """Counts in this process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._starts: Recent[tuple[str, int, float], deque[float]] = Recent(_TOOLS)

    def take(self, tool: str, calls: int, seconds: float, share: int | None = None) -> float:
        """Count a call and return 0, or count nothing and return the seconds until there is room."""
        allowed = min(calls, share or calls)
        with self._lock:
            now = time.monotonic()
            starts = self._within(tool, calls, seconds, now)
            if len(starts) >= allowed:
                return starts[-allowed] + seconds - now
            starts.append(now)
            return 0

    def note(self, tool: str, calls: int, seconds: float) -> None:
        """Count a call that was allowed elsewhere."""
        with self._lock:
            now = time.monotonic()
            self._within(tool, calls, seconds, now).append(now)

    def _within(self, tool: str, calls: int, seconds: float, now: float) -> deque[float]:
        key = (tool, calls, seconds)
        starts = self._starts[key] = self._starts.get(key) or deque()
        while starts and starts[0] + seconds <= now:
            starts.popleft()
        return starts
