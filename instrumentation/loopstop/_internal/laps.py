"""Following a graph round its cycle, where no history ties one lap to the next.

Work that begins at a node goes on in the branch that began there last time, so the engine sees it repeat. If
anything new has happened elsewhere since, or the request asks anything new, it gets a branch of its own.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import TYPE_CHECKING

from loopstop._internal.belonging import current_scope
from loopstop._internal.errors import shielded
from loopstop._internal.stepping import Inside
from loopstop_detection.messages import Message, ToolCall
from loopstop_detection.novelty.noise import without_timestamps
from loopstop_detection.recent import Recent
from loopstop_detection.step import handoff_target
from loopstop_detection.text import canonical, digest

if TYPE_CHECKING:
    from loopstop._internal.work import Conversation, Scope

_REMEMBERED = 1024
_QUOTABLE = 8
_KEPT_CHARACTERS = 16_384
# Not "step 3" or "round 3", which may name a piece of work.
_COUNTER = re.compile(r"\b(?:attempts?|try|tries|retry|retries|iteration|lap)\W{0,4}\d{1,6}\b", re.IGNORECASE)


@dataclass
class Course:
    """What a graph and the graphs inside it remember, during one call."""

    places: Recent[int, "Conversation"] = field(default_factory=lambda: Recent(_REMEMBERED))
    questions: Recent[int, None] = field(default_factory=lambda: Recent(_REMEMBERED))
    openings: Recent[int, str] = field(default_factory=lambda: Recent(_REMEMBERED))
    # A hand-off names a node, and the agent that works there may have another name.
    agents: Recent[str, str] = field(default_factory=lambda: Recent(_REMEMBERED))


@dataclass
class Visit:
    """One run of one node. The caller of each method holds the runtime's lock."""

    scope: "Scope"
    course: Course
    node: str
    place: int
    latest: "Conversation | None" = None
    _begun: Iterator[int] = field(default_factory=count)

    def next_place(self) -> int:
        return digest(str(self.place), str(next(self._begun)))

    def begin(self, conversation: "Conversation", messages: Sequence[Message] = ()) -> None:
        place, self.latest = self.next_place(), conversation
        before, self.course.places[place] = self.course.places.get(place), conversation
        conversation.news_elsewhere = conversation.session.news
        words = "\n".join(message.text for message in messages)
        first = self.course.openings[place] = self.course.openings.get(place, words[-_KEPT_CHARACTERS:])
        if messages and (question := _question(messages)) not in self.course.questions:
            self.course.questions[question] = None
            conversation.note_news(1)
        elif before and before.session is conversation.session and not _was_overtaken(before):
            conversation.id, conversation.asks_again = before.id, self._follows_up(words, first, before)

    def _follows_up(self, words: str, first: str, before: "Conversation") -> bool:
        """A question that only comes up again is a sample, or a row that is in a batch twice."""
        lately = (before, *islice(reversed(self.course.places.values()), _QUOTABLE))
        replies = [one.said for one in lately if one.said and one.said not in first]
        return any(reply in words[-_KEPT_CHARACTERS:] for reply in replies) or bool(_COUNTER.search(words))

    def go_on(self, conversation: "Conversation", with_results: bool) -> None:
        """A router gives the same reply on every lap, and that is no loop while its workers get on."""
        self.latest = conversation
        if not with_results and _was_overtaken(conversation):
            conversation.id = secrets.token_hex(8)
            conversation.news_elsewhere = conversation.session.news - conversation.news

    def note_taker(self, conversation: "Conversation", calls: Iterable[ToolCall]) -> None:
        """Where a hand-off leads to a node of the same graph, that node makes the next one."""
        if any(handoff_target(call.name) == self.node for call in calls):
            conversation.holder = self.node


_visit: ContextVar[Visit | None] = ContextVar("loopstop_visit", default=None)


def visit_in(scope: "Scope | None") -> Visit | None:
    visit = _visit.get()
    return visit if visit and visit.scope is scope else None


def agent_at(node: str) -> str:
    visit = _visit.get()
    return visit.course.agents.get(node, node) if visit else node


def current_node() -> str:
    visit = visit_in(current_scope.get())
    return visit.node if visit else ""


def visit(node: str, position: str = "") -> Inside:
    """Gives the block in which the node runs. `position` tells apart copies that run side by side."""
    with shielded("entering a node"):
        if scope := current_scope.get():
            return partial(_during, _enter(scope, _visit.get(), node, position))
    return nullcontext


def visit_if_inside(node: str) -> Inside:
    """For an agent that is no graph itself, and follows the laps of one around it."""
    return visit(node) if _visit.get() else nullcontext


@contextmanager
def _during(visit: Visit) -> Iterator[None]:
    outer = _visit.get()
    _visit.set(visit)
    try:
        yield
    finally:
        _visit.set(outer)


def _enter(scope: "Scope", outer: Visit | None, node: str, position: str) -> Visit:
    if outer and outer.scope is scope:
        # A task that a node starts is never another lap: a loop and a fan-out of tasks look alike.
        return Visit(scope, outer.course, node, outer.next_place())
    if scope.course is None:
        scope.course = (outer.course, outer.next_place()) if outer else (Course(), 0)
        if outer:
            outer.course.agents[outer.node] = scope.agent_path[-1]
    course, place = scope.course
    return Visit(scope, course, node, digest(str(place), node, position))


def _was_overtaken(conversation: "Conversation") -> bool:
    return conversation.session.news - conversation.news != conversation.news_elsewhere


def _question(messages: Sequence[Message]) -> int:
    """The words of a request. A prompt that grows by the same note on each lap keeps the same ones."""
    texts = []
    for message in messages:
        texts.append(without_timestamps(message.text) if message.role == "system" else message.text)
        texts += (f"{call.name} {canonical(call.arguments)}" for call in message.calls)
        texts += (str(result.content) for result in message.results)
    return digest(*sorted(set(_COUNTER.sub(" ", " ".join(texts)).split())))
