"""Making the post-mortems of stored sessions, and keeping them so that they are not made twice."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from weakref import WeakValueDictionary

from pydantic import ValidationError

from loopstop_detection.policy import Policy
from loopstop_detection.postmortem import post_mortem
from loopstop_detection.postmortem.shapes import Outline, PostMortem, StepView
from loopstop_processor.history.tallies import Tally
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store.reader import Reader, SessionNames
from loopstop_processor.store.steps import steps_to_replay

# From here on, a replay takes too long to wait for.
LONG_SPANS = 1000
_SPANS_IN_MEMORY = 50_000
_SESSIONS_IN_MEMORY = 200
_KEPT = """
    SELECT spans, findings, judged_by, body FROM postmortems WHERE session_id = {id:String}
    ORDER BY examined_at DESC LIMIT 1
"""


@dataclass(frozen=True, slots=True)
class Made:
    revision: tuple[int, int]
    judged_by: str
    post_mortem: PostMortem

    @property
    def is_long(self) -> bool:
        return self.revision[0] >= LONG_SPANS


class PostMortems:
    """Safe to share between threads."""

    def __init__(self, reader: Reader, policy: Callable[[], Policy]) -> None:
        self._reader = reader
        self._policy = policy
        self._version = version("loopstop")
        self._lock = threading.Lock()
        self._memory: OrderedDict[str, Made] = OrderedDict()
        self._makers: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()

    def latest(self, tally: Tally) -> Made | None:
        """The last that was made of this session, however old."""
        with self._lock:
            made = self._memory.get(tally.session_id)
        if made is None and tally.spans >= LONG_SPANS:
            for spans, findings, judged_by, body in self._reader.query(_KEPT, {"id": tally.session_id}):
                # Another version of Loopstop may have given it another shape.
                with suppress(ValidationError):
                    made = Made((spans, findings), judged_by, _from_lines(body))
                    self._remember(tally.session_id, made)
        return made

    def is_fresh(self, made: Made, tally: Tally) -> bool:
        return (made.revision, made.judged_by) == (tally.revision, self._judge(self._policy()))

    def fresh(self, tally: Tally, pause: Callable[[], None]) -> PostMortem:
        """`pause` is called between steps. Those who ask at once share one replay."""
        with self._lock:
            maker = self._makers.setdefault(tally.session_id, threading.Semaphore())
        with maker:
            made = self.latest(tally)
            if made is None or not self.is_fresh(made, tally):
                policy = self._policy()
                steps, notes = steps_to_replay(
                    self._reader, SessionNames(tally.session_id, tally.names), pause
                )
                whole = post_mortem(tally.session_id, steps, policy, tally.findings, pause)
                whole.report.notes += notes
                made = Made(tally.revision, self._judge(policy), whole)
                if made.is_long:
                    self._keep(tally, made)
                self._remember(tally.session_id, made)
            return made.post_mortem

    def forget(self, session_ids: set[str]) -> None:
        with self._lock:
            for session_id in self._memory.keys() & session_ids:
                del self._memory[session_id]

    def _judge(self, policy: Policy) -> str:
        return f"{policy.hash} {self._version}"

    def _keep(self, tally: Tally, made: Made) -> None:
        row = examined(tally) | {"judged_by": made.judged_by, "body": "\n".join(as_lines(made.post_mortem))}
        self._reader.keep("postmortems", [row])

    def _remember(self, session_id: str, made: Made) -> None:
        with self._lock:
            self._memory[session_id] = made
            self._memory.move_to_end(session_id)
            while len(self._memory) > _SESSIONS_IN_MEMORY or (
                len(self._memory) > 1
                and sum(one.revision[0] for one in self._memory.values()) > _SPANS_IN_MEMORY
            ):
                self._memory.popitem(last=False)


def as_lines(whole: PostMortem) -> Iterator[str]:
    """JSON of the outline, then of each step. In one piece, it would keep the interpreter from an order."""
    yield whole.model_dump_json(exclude={"steps"})
    for step in whole.steps:
        right_of_way.give_way()
        yield step.model_dump_json()


def _from_lines(text: str) -> PostMortem:
    outline, *lines = text.split("\n")
    steps = []
    for line in lines:
        right_of_way.give_way()
        steps.append(StepView.model_validate_json(line))
    return PostMortem(**dict(Outline.model_validate_json(outline)), steps=steps)


def examined(tally: Tally) -> dict[str, object]:
    """The columns that say which state of a session a row was made from."""
    return {
        "session_id": tally.session_id,
        "last_received_at": tally.last_received_ms,
        "spans": tally.spans,
        "findings": len(tally.findings),
        "examined_at": time.time_ns() // 1000,
    }
