"""A model client's span that strayed into a trace of its own, away from the framework's span of that call."""

from collections import deque
from copy import copy

from loopstop_detection.recent import Recent, keep
from loopstop_detection.step import Step
from loopstop_detection.twins import Call

_KEYS = 32_768
_ALIKE = 16
_PROCESSES = 4096
_PUT_OFF = 6000
_TAKEN_UP = 1024


class Strays:
    """Pairs the two across sessions, where they must have something in common besides their time."""

    def __init__(self) -> None:
        self._waiting: Recent[int, list[tuple[Call, str]]] = Recent(_KEYS)
        # Each process's only instrumentor, or None once it has shown two. Until then it can have no pair.
        self._instrumentors: dict[int, str | None] = {}
        self._put_off: deque[tuple[Call, str]] = deque(maxlen=_PUT_OFF)

    def pair(self, step: Step) -> tuple[str, str] | None:
        """The stray's trace and its twin's session or trace, if this is the second of them to come."""
        call, home = Call.of(step), step.session or step.trace_id
        only = self._instrumentors.get(call.process, step.instrumentor)
        is_alone = only == step.instrumentor
        keep(self._instrumentors, call.process, only if is_alone else None, _PROCESSES)
        if is_alone:
            self._put_off.append((call, home))
            return None
        if only is not None:
            for earlier in [one for one in self._put_off if one[0].process == call.process][-_TAKEN_UP:]:
                self._wait(*earlier)
        for key in _keys(call):
            for other, other_home in reversed(self._waiting.get(key, ())):
                for inner, outer, outer_home in ((other, call, home), (call, other, other_home)):
                    if not inner.parent_id and inner.fits_within(outer):
                        other.note_instrumentors(call)
                        return inner.trace_id, outer_home
        self._wait(call, home)
        return None

    def _wait(self, call: Call, home: str) -> None:
        # A copy, since pairing changes it and its session has it too.
        waiting = (copy(call), home)
        for key in _keys(call):
            self._waiting[key] = [*self._waiting.get(key, ())[-_ALIKE:], waiting]


def _keys(call: Call) -> list[int]:
    """The surest first: ids, then content."""
    return [call.process ^ sign for sign in (*call.ids, *call.signs) if sign]
