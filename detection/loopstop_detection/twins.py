"""Two instrumentors on one call make two spans, one within the other. The call still happened once."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from loopstop_detection.step import CALLS, MODEL, Step

T = TypeVar("T")

_CANDIDATES = 32
_MOST_TWINS = 8


@dataclass(slots=True)
class Call:
    """What is kept of a step to know its twin by. In `ids` and `signs`, 0 is not known."""

    trace_id: str
    span_id: str
    parent_id: str
    process: int
    instrumentors: tuple[str, ...]
    start_ns: int
    end_ns: int
    tool: str
    over_mcp: bool
    has_usage: bool
    # Twins never differ in one of these.
    ids: tuple[int, int]
    # Twins may differ in some of these, since each instrumentor spells content in its own way.
    signs: tuple[int, int, int]

    @classmethod
    def of(cls, step: Step) -> "Call":
        if step.as_call:
            return step.as_call
        # These never leave the process, so Python's own hash will do. That of "" is 0.
        call_ids = ""
        if step.kind is MODEL:
            said = [says] if (says := step.says) else []
            for call in step.reply.calls if step.reply else ():
                call_ids += call.id
                said.append(call.spelled())
            usage = hash((step.input_tokens, step.output_tokens)) if step.input_tokens else 0
            signs = (hash(tuple(said)) if said else 0, usage, step.turn.history.whole if step.turn else 0)
        else:
            signs = (hash(step.arguments or ""), hash(step.result or ""), 0)
        made = cls(
            step.trace_id,
            step.span_id,
            step.parent_id,
            hash((step.service, step.process)),
            (step.instrumentor, *step.other_instrumentors),
            step.start_ns,
            step.end_ns,
            step.tool,
            step.over_mcp,
            step.input_tokens is not None,
            (hash(step.response_id), hash(step.call_id or call_ids)),
            signs,
        )
        step.as_call = made if step.kind is MODEL else None
        return made

    def is_child_of(self, outer: "Call") -> bool:
        if (self.trace_id, self.parent_id) != (outer.trace_id, outer.span_id):
            return False
        # An MCP server has its own name for the tool, and its own clock.
        if self.over_mcp:
            return bool(outer.tool)
        return self.tool == outer.tool and self.start_ns >= outer.start_ns

    def fits_within(self, outer: "Call") -> bool:
        """Whether another instrumentor made this span meanwhile, and nothing says that it is another call."""
        if (self.tool, self.process) != (outer.tool, outer.process):
            return False
        if not set(self.instrumentors).isdisjoint(outer.instrumentors):
            return False
        if self.start_ns < outer.start_ns or self.end_ns > outer.end_ns:
            return False
        ids, signs = _compared(self.ids, outer.ids), _compared(self.signs, outer.signs)
        return all(ids) and (bool(ids) or any(signs) or not signs)

    def standing_for(self, outer: "Call") -> "Call":
        """In the outer span's place, so that no other claims this one, but a third may wrap both."""
        both = replace(self, parent_id=outer.parent_id, trace_id=outer.trace_id)
        both.note_instrumentors(outer)
        return both

    def note_instrumentors(self, twin: "Call") -> None:
        self.instrumentors = tuple({*self.instrumentors, *twin.instrumentors})


class Twins:
    """Finds the twin of a step that was judged already, when the two did not arrive together."""

    __slots__ = ("_instrumentor", "_parents", "_recent", "_several")

    def __init__(self) -> None:
        self._recent: list[Call] = []
        self._parents: list[str] = []
        self._instrumentor = ""
        self._several = False

    def earlier_twin(self, step: Step) -> Call | None:
        """The inner span of this same call, which ended first. With none, this step is remembered."""
        call = Call.of(step)
        self._several |= bool(self._recent) and step.instrumentor != self._instrumentor
        self._instrumentor = step.instrumentor
        # A twin is a child of this span, or is another instrumentor's.
        at = _inner_twin(self._recent, call) if self._several or step.span_id in self._parents else None
        if at is not None:
            self._recent[at] = self._recent[at].standing_for(call)
            self._parents[at] = call.parent_id
            return self._recent[at]
        if len(self._recent) == _CANDIDATES:
            del self._recent[0], self._parents[0]
        self._recent.append(call)
        self._parents.append(call.parent_id)
        return None


def merged(items: list[Step | T]) -> list[Step | T]:
    """These steps, which are in order, with each pair of twins as one step that holds what either knew."""
    if not _may_hold_twins(items):
        return items
    kept: list[Step | T] = []
    recent: deque[tuple[int, Step]] = deque(maxlen=_CANDIDATES)
    for step in items:
        if not isinstance(step, Step) or step.stamp or step.kind not in CALLS:
            kept.append(step)
            continue
        within = [i for i, (_, inner) in enumerate(recent) if _may_be_within(inner, step)]
        at = _inner_twin([Call.of(recent[i][1]) for i in within], Call.of(step)) if within else None
        if at is None:
            recent.append((len(kept), step))
            kept.append(step)
        else:
            place, inner = recent[within[at]]
            kept[place] = both = _completed(step, inner)
            recent[within[at]] = (place, both)
    return kept


def _may_hold_twins(items: Sequence[object]) -> bool:
    instrumentors, parents = set(), set()
    for step in items:
        if isinstance(step, Step) and not step.stamp and step.kind in CALLS:
            if step.span_id in parents:
                return True
            instrumentors.add(step.instrumentor)
            parents.add(step.parent_id)
    return len(instrumentors) > 1


def _may_be_within(inner: Step, outer: Step) -> bool:
    if inner.parent_id == outer.span_id:
        return True
    return inner.start_ns >= outer.start_ns and inner.instrumentor != outer.instrumentor


def _inner_twin(calls: Sequence[Call], outer: Call) -> int | None:
    """A child is surer than a look-alike. Of several, the last is the attempt that was answered."""
    for is_twin in (Call.is_child_of, Call.fits_within):
        for at in reversed(range(len(calls))):
            if is_twin(calls[at], outer):
                return at
    return None


def _completed(outer: Step, inner: Step) -> Step:
    """The outer span knows the agent and the trace. The inner one saw the wire, and its usage."""
    usage = outer if inner.input_tokens is None else inner
    return replace(
        outer,
        start_ns=max(inner.start_ns, outer.start_ns),
        end_ns=max(inner.end_ns, outer.start_ns),
        other_instrumentors=(inner.instrumentor, *inner.other_instrumentors[:_MOST_TWINS]),
        error=outer.error or inner.error,
        user=outer.user or inner.user,
        agent=outer.agent or inner.agent,
        model=usage.model or outer.model,
        provider=usage.provider or outer.provider,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        turn=outer.turn or inner.turn,
        reply=outer.reply or inner.reply,
        call_id=outer.call_id or inner.call_id,
        arguments=inner.arguments if outer.arguments is None else outer.arguments,
        result=inner.result if outer.result is None else outer.result,
    )


def _compared(ours: Sequence[int], theirs: Sequence[int]) -> list[bool]:
    return [a == b for a, b in zip(ours, theirs, strict=True) if a and b]
