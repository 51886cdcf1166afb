"""What a live session keeps while its past is on the way, and what it takes over from that past."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from loopstop_detection.step import CALLS, Step
from loopstop_processor.recall import Ask, Past, Recall
from loopstop_processor.recall.past import key_of

T = TypeVar("T")

HOLD_SECONDS = 3.0
PATIENCE_SECONDS = 60.0
# In all sessions together. Past this, the one that has waited longest gives up.
MOST_KEPT_STEPS = 50_000


@dataclass(slots=True)
class Awaited:
    ask: Ask
    # Till then its steps are not judged. After that they are judged as a new session's, for the time being.
    hold_until: float
    give_up_at: float
    # All that have come, to be judged on top of the past.
    steps: list[Step] = field(default_factory=list)
    # Those that were judged for the time being, and what was found in them.
    counted: set[int] = field(default_factory=set)
    acted_on: set[str] = field(default_factory=set)
    # The agent's own findings, which are old news if they are in the past too.
    told: list[Step] = field(default_factory=list)
    # Whether steps were judged before the ask, and so are in neither.
    is_broken: bool = False

    def has_named_runs(self) -> bool:
        """Whether an order may name a run as only this engine does. Under another name it would not hold."""
        return bool(self.acted_on) and not all(step.stamp for step in self.steps)


@dataclass(slots=True)
class Resumed:
    """Steps that a rebuilt engine has yet to see, though the rest of the server has."""

    counted: set[int]
    acted_on: set[str]
    unbroken_until_ns: float
    # Those of them that come before the place where steps may be missing.
    tail: set[int]

    @classmethod
    def of(cls, past: Past, awaited: Awaited) -> "Resumed":
        tail = set(map(key_of, past.tail))
        unbroken_until_ns = -math.inf if awaited.is_broken else past.unbroken_until_ns
        return cls(tail | awaited.counted, past.on_record | awaited.acted_on, unbroken_until_ns, tail)

    def follows_a_hole(self, step: Step) -> bool:
        """For the first new call alone. Sequence numbers need no guess."""
        if step.kind not in CALLS or key_of(step) in self.tail:
            return False
        unbroken_until_ns, self.unbroken_until_ns = self.unbroken_until_ns, math.inf
        return not step.stamp and step.start_ns > unbroken_until_ns

    def strike_off(self, step: Step) -> bool:
        """Whether it has been counted before."""
        key = key_of(step)
        was_counted = key in self.counted
        self.counted.discard(key)
        self.tail.discard(key)
        return was_counted

    def is_over(self) -> bool:
        return not self.counted and self.unbroken_until_ns == math.inf


class Homecomings(Generic[T]):
    """The sessions whose pasts have been asked for. With no `Recall`, there are none. For one thread."""

    def __init__(self, recall: Recall | None) -> None:
        self._recall = recall
        self._open: OrderedDict[Ask, tuple[T, Awaited]] = OrderedDict()
        self._kept_steps = 0
        self._touched: dict[Ask, float] = {}
        self._put_off: deque[tuple[dict[Ask, float], Callable[[], None]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._open or self._put_off)

    def note_absent(self, session: str) -> None:
        if self._recall:
            self._recall.sessions.add(session)

    def note_alias(self, alias: str) -> None:
        if self._recall:
            self._recall.aliases.add(alias)

    def expect(self, owner: T, ask: Ask, is_named: bool, now: float) -> Awaited | None:
        """Ask for a session's past, unless it can have none."""
        if (recall := self._recall) is None:
            return None
        if ask.trace == ask.session or ask.trace not in recall.sessions:
            ask.trace = ""
        if not (
            ask.trace or ask.session in recall.sessions or (not is_named and ask.session in recall.aliases)
        ):
            return None
        hold = HOLD_SECONDS if recall.answers_within(HOLD_SECONDS) else 0
        awaited = Awaited(ask, now + hold, now + PATIENCE_SECONDS)
        self._open[ask] = owner, awaited
        recall.ask(ask)
        return awaited

    def keep(self, awaited: Awaited, steps: list[Step]) -> None:
        awaited.steps += steps
        self._kept_steps += len(steps)
        self._touched[awaited.ask] = awaited.hold_until

    def once_read(self, store: Callable[[], None], now: float) -> None:
        """Store the steps that have come since the last call, once their pasts are read or overdue.

        In the store a copy replaces its original, which could then not be told from a new span.
        """
        touched, self._touched = self._touched, {}
        if self._is_being_read(touched, now):
            self._put_off.append((touched, store))
        else:
            store()

    def catch_up(self, now: float) -> None:
        for _ in range(len(self._put_off)):
            if self._is_being_read(self._put_off[0][0], now):
                self._put_off.rotate(-1)
            else:
                self._put_off.popleft()[1]()

    def replace(self, earlier: Awaited, awaited: Awaited) -> None:
        self.end(earlier)
        self.keep(awaited, earlier.steps)
        awaited.counted |= earlier.counted
        awaited.acted_on |= earlier.acted_on
        awaited.told, earlier.told = earlier.told + awaited.told, []
        awaited.is_broken |= earlier.is_broken

    def end(self, awaited: Awaited) -> None:
        if self._recall and self._open.pop(awaited.ask, None):
            self._kept_steps -= len(awaited.steps)
            self._recall.withdraw(awaited.ask)

    def settled(self, now: float) -> Iterator[tuple[T, Past | None]]:
        """Those whose past has come, or is given up on. `end` each before taking the next."""
        while self._recall and self._recall.answers:
            ask, past = self._recall.answers.popleft()
            if ask in self._open:
                yield self._open[ask][0], past
        while self._open:
            owner, awaited = next(iter(self._open.values()))
            if now < awaited.give_up_at and self._kept_steps <= MOST_KEPT_STEPS:
                return
            yield owner, None

    def open_ends(self) -> Iterator[Step]:
        while self._recall and self._recall.open_ends:
            yield self._recall.open_ends.popleft()

    def _is_being_read(self, asks: dict[Ask, float], now: float) -> bool:
        return any(now < hold_until and ask in self._open for ask, hold_until in asks.items())
