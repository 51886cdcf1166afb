"""Rate limits that all processes share, counted in memory and shared out between sessions."""

import asyncio
import time
from collections import Counter, OrderedDict, deque
from itertools import islice
from typing import NamedTuple

from loopstop_detection.quotas import ASK_AGAIN_SECONDS, QuotaAnswer, QuotaRequest

MAX_QUOTAS = 4096
MAX_REMEMBERED = 500_000
_LONGEST_LINE = 1024
_PROCESSES_SECONDS = 60
_LOOK_AHEAD = 1024
# A session may hold this many calls for each that it leaves free. Alone it gets 80% of a quota, two such
# get 44% each, and however many there are, some room is left for a session that has used little.
_HELD_PER_FREE = 4
_GRACE_SECONDS = 1.0
_BETWEEN_PAUSES = 16
# No hash is this.
_NOBODY = -1


class _Place(NamedTuple):
    since: float
    until: float


class Quota:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # When each call leaves the window, and whose it is.
        self._calls: deque[tuple[float, int]] = deque()
        self._held: Counter[int] = Counter()
        self._line: dict[int, _Place] = {}
        self._just_freed: deque[float] = deque(maxlen=_LONGEST_LINE)
        self._processes: OrderedDict[int, float] = OrderedDict()

    def remembered(self) -> int:
        return len(self._calls) + len(self._line) + len(self._just_freed) + len(self._processes)

    def leaving(self) -> list[float]:
        """When each call leaves the window, the soonest first."""
        return [leaves for leaves, _ in self._calls]

    def inherit(self, leaving: list[float]) -> None:
        """Begin with calls that were counted elsewhere. They are no session's."""
        self._calls.extend((leaves, _NOBODY) for leaves in leaving)
        self._held[_NOBODY] += len(leaving)

    def ask(self, request: QuotaRequest, now: float) -> QuotaAnswer:
        self._expire(now)
        session, process = hash(request.session), hash(request.process)
        self._processes[process] = now
        self._processes.move_to_end(process)
        waited = self._line.pop(session, None)
        since = waited.since if waited else now
        rank = (self._held[session], since)
        ahead = sum((self._held[other], place.since) < rank for other, place in self._line.items())
        free = request.calls - len(self._calls)
        # Room is kept for those ahead for a moment only, so callers that have given up waste next to none.
        if _may_take(self._held[session], free - min(ahead, len(self._just_freed))):
            self._calls.append((now + self._seconds, session))
            self._held[session] += 1
            if waited:
                # It may be back at once, and a loop would meanwhile take all that has come free.
                self._line[session] = _Place(now, now + _GRACE_SECONDS)
            return QuotaAnswer(retry_after=0, processes=len(self._processes))
        seconds = self._until_room(session, free - ahead, now)
        if request.waits and len(self._line) < _LONGEST_LINE:
            self._line[session] = _Place(since, now + min(seconds, ASK_AGAIN_SECONDS) + _GRACE_SECONDS)
        return QuotaAnswer(retry_after=seconds, processes=len(self._processes))

    def _until_room(self, session: int, free: int, now: float) -> float:
        held, seconds = self._held[session], self._seconds
        for leaves, whose in islice(self._calls, _LOOK_AHEAD):
            held, free, seconds = held - (whose == session), free + 1, leaves - now
            if _may_take(held, free):
                break
        return min(seconds, self._seconds)

    def _expire(self, now: float) -> None:
        while self._calls and self._calls[0][0] <= now:
            left, session = self._calls.popleft()
            self._just_freed.append(left)
            self._held[session] -= 1
            if not self._held[session]:
                del self._held[session]
        while self._just_freed and self._just_freed[0] + min(_GRACE_SECONDS, self._seconds / 2) <= now:
            self._just_freed.popleft()
        for session in [session for session, place in self._line.items() if place.until <= now]:
            del self._line[session]
        gone = now - max(self._seconds, _PROCESSES_SECONDS)
        while self._processes and next(iter(self._processes.values())) <= gone:
            self._processes.popitem(last=False)


class Quotas:
    """For one thread. `now` counts seconds and never goes back."""

    def __init__(self) -> None:
        self._quotas: OrderedDict[tuple[str, float], Quota] = OrderedDict()
        self._remembered = 0

    async def answer(self, requests: list[QuotaRequest]) -> list[QuotaAnswer]:
        answers = []
        for request in requests:
            answers.append(self.ask(request, time.monotonic()))
            if len(answers) % _BETWEEN_PAUSES == 0:
                # Orders go out on this loop too.
                await asyncio.sleep(0)
        return answers

    def ask(self, request: QuotaRequest, now: float) -> QuotaAnswer:
        # Not by `calls` too, or the old and the new version of a service would each have a whole quota.
        key = (request.tool, request.seconds)
        quota = self._quotas[key] = self._quotas.get(key) or Quota(request.seconds)
        self._quotas.move_to_end(key)
        before = quota.remembered()
        answer = quota.ask(request, now)
        self._remembered += quota.remembered() - before
        while self._remembered > MAX_REMEMBERED or len(self._quotas) > MAX_QUOTAS:
            self._remembered -= self._quotas.popitem(last=False)[1].remembered()
        return answer


def _may_take(held: int, free: int) -> bool:
    return held <= _HELD_PER_FREE * (free - 1)
