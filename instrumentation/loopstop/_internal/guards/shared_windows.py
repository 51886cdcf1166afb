"""Rate limits that all processes share: the server counts, and this process while the server is away."""

import threading
import time

from loopstop._internal.guards.limits import Limit
from loopstop._internal.guards.quota_line import Asked, QuotaLine
from loopstop._internal.guards.windows import Windows
from loopstop._internal.link import Link
from loopstop._internal.servers import Line
from loopstop_detection.quotas import ASK_AGAIN_SECONDS, LONGEST_NAME, QuotaRequest
from loopstop_detection.recent import Recent
from loopstop_detection.text import digest, encodable

_REMEMBERED = 4096


class SharedWindows:
    """A turn takes two steps, `ask` and `settle`, and the caller waits between them in its own way."""

    def __init__(self, link: Link | None, process: str) -> None:
        self._line = QuotaLine(Line(link.servers)) if link else None
        self._link = link
        self._process = process
        self._here = Windows()
        self._lock = threading.RLock()
        self._processes: Recent[str, int] = Recent(_REMEMBERED)
        # When to ask again, and when there should be room.
        self._refusals: Recent[tuple[str, Limit, str], tuple[float, float]] = Recent(_REMEMBERED)

    def refused_for(self, tool: str, limit: Limit, session: str) -> float:
        """What is left of the last refusal, so that asking without pause costs the server little."""
        with self._lock:
            again, room = self._refusals.get((tool, limit, session), (0, 0))
        return room - now if (now := time.monotonic()) < again else 0

    def ask(self, tool: str, limit: Limit, session: str, waits: bool) -> Asked | None:
        # The push stream has shown whether a server is there, and that it is ours.
        if self._line is None or not (self._link and self._link.feed.connected):
            return None
        request = QuotaRequest(
            tool=encodable(tool)[:LONGEST_NAME],
            calls=limit.calls,
            seconds=limit.seconds,
            session=f"{digest(session or self._process):016x}",
            process=f"{digest(self._process):016x}",
            waits=waits,
        )
        return self._line.ask(request)

    def settle(self, tool: str, limit: Limit, session: str, asked: Asked | None) -> float:
        """0 if the call may run, and is counted, or else the seconds until there should be room."""
        if self._line and asked and not asked.done():
            self._line.failed("the server did not answer in time")
        answer = asked.result() if asked and asked.done() else None
        with self._lock:
            if answer is None:
                share = limit.local_calls or max(1, limit.calls // self._processes.get(tool, 1))
                return self._here.take(tool, limit.calls, limit.seconds, share)
            self._processes[tool] = answer.processes
            if seconds := answer.retry_after:
                now = time.monotonic()
                self._refusals[tool, limit, session] = (now + min(seconds, ASK_AGAIN_SECONDS), now + seconds)
            else:
                # Or an outage would hand this process a fresh share on top of what it has had.
                self._here.note(tool, limit.calls, limit.seconds)
            return seconds
