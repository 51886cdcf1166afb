"""Putting one session's steps in the order that they happened, and saying where some are missing."""

import heapq
from dataclasses import dataclass, field

from loopstop_detection.clocks import is_leap, latest
from loopstop_detection.recent import keep
from loopstop_detection.step import CALLS, Step
from loopstop_detection.streams import replies_first
from loopstop_detection.twins import merged

# How long a step waits for earlier ones to overtake it, in seconds.
UNSTAMPED_WAIT = 1.5
SEVERAL_STREAMS_WAIT = 0.15
GAP_WAIT = 5.0

_TWIN_LEAD = 0.25
_CLOCK_JUMP_NS = 3600 * 10**9
_SEQUENCE_LEAP = 1000
_SOURCES = 1024


class Gap:
    """Steps are missing here, so what came before says nothing about what follows."""


@dataclass(slots=True)
class _Stream:
    expected: int = 1
    last_end_ns: int = 0
    early: dict[int, Step] = field(default_factory=dict)
    give_up_at: float = 0.0


def position(step: Step) -> tuple[int, int, str]:
    """Steps are taken as they end, which is when their spans can first be seen; a child before its parent."""
    return (step.end_ns, -step.start_ns, step.span_id)


class ReorderBuffer:
    """Stamped steps follow their sequence numbers. Others wait a moment, and follow their clocks.

    A step that comes after its place has been passed is left out: only a replay can use it.
    """

    __slots__ = ("_arrivals", "_broken", "_era", "_newest_ns", "_ready", "_streams", "_taken_until")

    def __init__(self) -> None:
        self._ready: list[tuple[tuple[int, int, int, str], int, float, Step | Gap]] = []
        # Times cannot be compared across a clock's leap, so there steps keep their order of arrival.
        self._era = self._newest_ns = 0
        self._arrivals = 0
        self._streams: dict[str, _Stream] = {}
        self._broken: dict[str, _Stream] = {}
        self._taken_until: dict[tuple[str, str], int] = {}

    def add(self, step: Step, now: float) -> None:
        if step.stamp is None:
            self._push(position(step), now + UNSTAMPED_WAIT, step)
            return
        name = step.stamp.stream
        stream = self._broken.get(name) or self._streams.get(name) or _Stream()
        keep(self._streams, name, stream, _SOURCES)
        if stream.expected - step.stamp.sequence > _SEQUENCE_LEAP and step.end_ns >= stream.last_end_ns:
            # It is no late span, so a wrong number has put the count far ahead.
            self._enqueue(stream, Gap(), step.end_ns, now)
            stream.expected = step.stamp.sequence
        if step.stamp.sequence >= stream.expected:
            stream.early[step.stamp.sequence] = step
            self._advance(name, stream, now)

    def absorb(self, other: "ReorderBuffer") -> None:
        """Take over the waiting steps of a session that turned out to be this one."""
        for place, _, due, item in sorted(other._ready):
            self._push(place[1:], due, item)

    def waiting(self) -> list[Step]:
        early = (step for stream in self._broken.values() for step in stream.early.values())
        return [*(item for *_, item in self._ready if isinstance(item, Step)), *early]

    def next_due(self) -> float | None:
        if not self._broken:
            return self._ready[0][2] if self._ready else None
        times = [stream.give_up_at for stream in self._broken.values()]
        if self._ready:
            times.append(self._ready[0][2])
        return min(times)

    def take(self, now: float) -> list[Step | Gap]:
        for name, stream in list(self._broken.items()) if self._broken else ():
            if stream.give_up_at <= now:
                for sequence in sorted(stream.early):
                    if sequence != stream.expected:
                        self._enqueue(stream, Gap(), stream.early[sequence].end_ns, now)
                    step = stream.early.pop(sequence)
                    self._enqueue(stream, step, step.end_ns, now)
                    stream.expected = sequence + 1
                del self._broken[name]
        due = self._due(now)
        return replies_first(merged(due)) if len(due) > 1 else due

    def _due(self, now: float) -> list[Step | Gap]:
        due: list[Step | Gap] = []
        item: Step | Gap | None = None
        while self._ready and (self._ready[0][2] <= now or self._next_encloses(item, now)):
            item = heapq.heappop(self._ready)[3]
            if isinstance(item, Gap) or item.stamp or item.kind not in CALLS:
                due.append(item)
            else:
                due += self._unless_late(item)
        return due

    def _next_encloses(self, taken: Step | Gap | None, now: float) -> bool:
        """A twin or a stream that was sent a moment later goes along with the step within it."""
        _, _, due, step = self._ready[0]
        if not isinstance(taken, Step) or not isinstance(step, Step) or taken.stamp or step.stamp:
            return False
        return due <= now + _TWIN_LEAD and step.start_ns <= taken.start_ns

    def _advance(self, name: str, stream: _Stream, now: float) -> None:
        due = now + (SEVERAL_STREAMS_WAIT if len(self._streams) > 1 else 0)
        while step := stream.early.pop(stream.expected, None):
            self._enqueue(stream, step, step.end_ns, due)
            stream.expected += 1
            self._broken.pop(name, None)
        if stream.early and name not in self._broken:
            self._broken[name] = stream
            stream.give_up_at = now + GAP_WAIT

    def _enqueue(self, stream: _Stream, item: Step | Gap, end_ns: int, due: float) -> None:
        # Within a stream the numbers decide, even where its clock steps back.
        stream.last_end_ns = latest(stream.last_end_ns + 1, end_ns)
        self._push((stream.last_end_ns, 0, ""), due, item)

    def _push(self, place: tuple[int, int, str], due: float, item: Step | Gap) -> None:
        self._era += is_leap(self._newest_ns, place[0])
        self._newest_ns = place[0]
        self._arrivals += 1
        heapq.heappush(self._ready, ((self._era, *place), self._arrivals, due, item))

    def _unless_late(self, step: Step) -> tuple[Step | Gap, ...]:
        # Each process is held to its own clock: batching and skew put one always behind another.
        source = (step.service, step.process)
        behind_ns = self._taken_until.get(source, 0) - step.end_ns
        # One span dated years ahead must not make every later one late.
        if 0 < behind_ns < _CLOCK_JUMP_NS:
            return (Gap(),)
        keep(self._taken_until, source, step.end_ns, _SOURCES)
        return (Gap(), step) if behind_ns > 0 else (step,)
