"""A model client's span that strayed into a trace of its own, away from the framework's span of that call."""

from loopstop_detection.recent import Recent
from loopstop_detection.step import Step
from loopstop_detection.twins import Call

_KEYS = 32_768
_ALIKE = 16


class Strays:
    """Pairs the two across sessions, where they must have something in common besides their time."""

    def __init__(self) -> None:
        self._waiting: Recent[int, list[tuple[Call, str]]] = Recent(_KEYS)

    def pair(self, step: Step) -> tuple[str, str] | None:
        """The stray's trace and its twin's session or trace, if this is the second of them to come."""
        call, home = Call.of(step), step.session or step.trace_id
        # The surest first: ids, then content.
        keys = [call.process ^ sign for sign in (*call.ids, *call.signs) if sign is not None]
        for key in keys:
            for other, other_home in reversed(self._waiting.get(key, ())):
                for inner, outer, outer_home in ((other, call, home), (call, other, other_home)):
                    if not inner.parent_id and inner.fits_within(outer):
                        other.instrumentors |= call.instrumentors
                        return inner.trace_id, outer_home
        for key in keys:
            self._waiting[key] = [*self._waiting.get(key, ())[-_ALIKE:], (call, home)]
        return None
