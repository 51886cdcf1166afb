"""Where rate limits are counted."""

import threading
import time
from collections import deque

from loopstop_detection.recent import Recent

_TOOLS = 4096


class Windows:
    """Counts in this process. To share limits between processes, `take` is the one thing to replace."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._starts: Recent[tuple[str, int, float], deque[float]] = Recent(_TOOLS)

    def take(self, tool: str, calls: int, seconds: float) -> float:
        """Count a call and return 0, or count nothing and return the seconds until there is room."""
        with self._lock:
            now, key = time.monotonic(), (tool, calls, seconds)
            starts = self._starts[key] = self._starts.get(key) or deque()
            while starts and starts[0] + seconds <= now:
                starts.popleft()
            if len(starts) >= calls:
                return starts[0] + seconds - now
            starts.append(now)
            return 0
