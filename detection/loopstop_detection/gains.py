"""How much an agent has gained, by the state or the score that it reports."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from types import SimpleNamespace

import orjson
from pydantic import BaseModel

from loopstop_detection.novelty.words import folded
from loopstop_detection.recent import Recent
from loopstop_detection.text import digest

_VALUES = 10_000
_DEPTH = 32
_STATES = 1024
# These change at every lap of any loop.
_NOISE = frozenset({"attempt", "attempts", "tries", "retries", "iteration", "elapsed", "timestamp"})
# Modules whose objects say all of themselves in `str()`.
_SPELLED_OUT = ("datetime", "decimal", "pathlib", "pathlib._local", "uuid")


class _Unreadable(Exception):
    pass


@dataclass(slots=True, frozen=True)
class State:
    """A snapshot in digests and floats, which later changes to the object do not reach."""

    # For each key: the digest of all that is exact under it, and its floats in order.
    values: Mapping[int, tuple[int, tuple[float, ...]]]

    @classmethod
    def of(cls, state: object) -> "State | None":
        """None for what cannot be compared."""
        values, room = {}, iter(range(_VALUES))
        try:
            named = _fields(state)
            for key, value in ({"": state} if named is None else named).items():
                leaves = list(_leaves(str(key), value, room, _DEPTH))
                exact = digest(*(leaf if isinstance(leaf, str) else "" for leaf in leaves))
                values[digest(repr(key))] = (exact, tuple(one for one in leaves if isinstance(one, float)))
        except _Unreadable:
            return cls._as_a_whole(state)
        return cls(values)

    @classmethod
    def _as_a_whole(cls, state: object) -> "State | None":
        """Any change counts in a state that is too large to walk."""
        try:
            return cls({0: (digest(orjson.dumps(state, option=orjson.OPT_SORT_KEYS).decode()), ())})
        except TypeError:
            return None

    def gain_over(self, before: "State") -> float:
        """1 for a new key or an exact value that changed. Floats count by the share that they moved."""
        gain = 0.0
        for key, (exact, floats) in self.values.items():
            if key not in before.values or before.values[key][0] != exact:
                return 1
            for new, old in zip(floats, before.values[key][1], strict=False):
                if new != old:
                    gain = max(gain, abs(new - old) / abs(old) if old else 1)
        return _rounded(gain)

    @property
    def signature(self) -> int:
        return digest(repr(sorted(self.values.items())))


class Gains:
    """Measures from the last real progress, so small gains add up and a seesaw gains nothing."""

    def __init__(self) -> None:
        self._state: State | None = None
        self._score: float | None = None
        self._seen: Recent[int, None] = Recent(_STATES)

    def add(self, states: Iterable[State | None], score: float | None, threshold: float) -> float:
        """What one report gains, from 0 to 1. It has one state or none."""
        gains = [self._of_state(state, threshold) for state in states]
        return max([*gains, 0 if score is None else self._of_score(score, threshold)])

    def _of_state(self, state: State | None, threshold: float) -> float:
        # What cannot be read is never the same as anything.
        if state is None:
            return 1
        if (signature := state.signature) in self._seen:
            return 0
        gain = 1 if self._state is None else state.gain_over(self._state)
        if gain >= threshold:
            self._state, self._seen[signature] = state, None
        return gain

    def _of_score(self, score: float, threshold: float) -> float:
        if math.isnan(score) or score == self._score:
            return 0
        gain = 1 if self._score is None else _rounded(score - self._score)
        if gain >= threshold:
            self._score = score
        return gain


def score_in(value: object) -> float | None:
    """The value as a score, if it is a number."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf


def _rounded(gain: float) -> float:
    # 0.3 - 0.2 is a hair under 0.1.
    return round(min(max(gain, 0.0), 1.0), 9)


def _fields(value: object) -> Mapping[object, object] | None:
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    # Any other object may keep its state where it cannot be seen.
    return dict(vars(value).items()) if isinstance(value, BaseModel | SimpleNamespace) else None


def _leaves(key: str, value: object, room: Iterator[int], depth: int) -> Iterator[str | float]:
    if next(room, None) is None or not depth:
        raise _Unreadable
    if key in _NOISE and isinstance(value, str | Real | datetime):
        return
    if isinstance(value, Real) and not isinstance(value, Integral) and math.isfinite(value):
        yield float(value)
    elif isinstance(value, str | Real) or value is None:
        yield folded(str(value))
    elif (named := _fields(value)) is not None:
        for name in sorted(named, key=repr):
            yield repr(name)
            yield from _leaves(str(name), named[name], room, depth - 1)
    elif isinstance(value, list | tuple | deque | Set):
        items = sorted(value, key=repr) if isinstance(value, Set) else value
        yield f"[{len(items)}"
        for item in items:
            yield from _leaves("", item, room, depth - 1)
    elif isinstance(value, Enum | bytes) or type(value).__module__ in _SPELLED_OUT:
        yield str(value)
    else:
        raise _Unreadable
