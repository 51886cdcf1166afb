"""Which session a step belongs to."""

from collections.abc import Callable

from loopstop_detection.continuations import Continuations
from loopstop_detection.messages import Links
from loopstop_detection.recent import Recent
from loopstop_detection.step import MODEL, Step
from loopstop_detection.strays import Strays
from loopstop_detection.text import digest


class SessionIndex:
    """An explicit id names a session. Failing that, a trace is one, with the traces that continue it.

    A trace's id stands in for its session until more is known. It then becomes an alias, and `on_alias`
    hears of it. Two explicit ids are never joined.
    """

    def __init__(self, limit: int, on_alias: Callable[[str, str], None] | None = None) -> None:
        self._on_alias = on_alias
        self._aliases: Recent[str, str] = Recent(limit)
        self._explicit: Recent[str, None] = Recent(limit)
        # One trace may hold many conversations, and some instrumentors name them on model spans only.
        self._by_parent: Recent[str, str] = Recent(limit)
        self._replies: Continuations[str] = Continuations(limit)
        self._early_requests: Continuations[str] = Continuations(limit)
        self._strays = Strays()
        self._homes: Recent[str, None] = Recent(limit)

    def learn(self, step: Step) -> None:
        """Take in what this step says about identity. Steps may come in any order, but each only once."""
        if step.session:
            self._follow_name(step)
        elif step.turn:
            self._follow_messages(step)
        if step.kind is MODEL and not step.stamp and (pair := self._strays.pair(step)):
            self._take_home(*pair)

    def restore(self, name: str, session: str, is_explicit: bool) -> None:
        """Take in what was once known: that this name stands for this session."""
        if is_explicit:
            self._explicit[session] = None
        self._join(name, session)

    def leave_open(self, step: Step) -> None:
        """Let a later request continue this step's reply. `learn` does this too."""
        # All hidden replies look alike, and would join strangers.
        if not step.turn or step.reply is None or (step.says is None and not step.reply.calls):
            return
        leaves = _within(step, step.turn.history.links(step.reply))
        if later := self._early_requests.claim(leaves):
            self._join(later, step.trace_id)
        else:
            self._replies.offer(leaves, step.trace_id)

    def session_of(self, step: Step) -> str:
        return (
            step.session or self._by_parent.get(step.trace_id + step.parent_id) or self.resolve(step.trace_id)
        )

    def is_named(self, session: str) -> bool:
        """Whether a span gave this id, as against a trace's that stands in."""
        return session in self._explicit

    def resolve(self, name: str) -> str:
        if name not in self._aliases:
            return name
        passed = []
        while target := self._aliases.get(name):
            passed.append(name)
            name = target
        for alias in passed:
            self._aliases[alias] = name
        return name

    def forget(self, aliases: set[str]) -> None:
        for alias in aliases:
            self._aliases.pop(alias, None)

    def peek(self, name: str) -> str:
        """Like `resolve`, but it changes nothing, so another thread may call it."""
        while target := self._aliases.get(name):
            name = target
        return name

    def _follow_name(self, step: Step) -> None:
        if self._aliases.get(step.trace_id) == step.session and step.session in self._explicit:
            self._aliases.move_to_end(step.trace_id)
            self._explicit.move_to_end(step.session)
            return
        self._explicit[step.session] = None
        self._join(step.trace_id, step.session)
        if self.resolve(step.trace_id) != step.session:
            for parent_id in filter(None, (step.parent_id, step.span_id)):
                self._by_parent[step.trace_id + parent_id] = step.session

    def _follow_messages(self, step: Step) -> None:
        assert step.turn
        continues = _within(step, step.turn.continues)
        if earlier := self._replies.claim(continues):
            self._join(step.trace_id, earlier)
        elif continues:
            self._early_requests.offer(continues, step.trace_id)
        # A request that failed leaves the conversation where it was, for its retry to continue.
        # But a reply that nobody was seen to give may be a greeting that every conversation opens with.
        if step.reply is None and earlier:
            self._replies.offer(continues, step.trace_id)
        self.leave_open(step)

    def _take_home(self, stray: str, home: str) -> None:
        # Strays of identical conversations can be crossed, and must not join the conversations themselves.
        if self.resolve(stray) not in self._homes:
            self._join(stray, home)
        self._homes[self.resolve(home)] = None

    def _join(self, name: str, other: str) -> None:
        alias, session = self.resolve(name), self.resolve(other)
        if alias in self._explicit:
            alias, session = session, alias
        if alias == session or alias in self._explicit:
            return
        self._aliases[alias] = session
        if self._on_alias:
            self._on_alias(alias, session)


def _within(step: Step, links: Links) -> Links:
    """The step's own trace and instrumentor come first, or identical conversations would be crossed."""
    if not links:
        return ()
    service = digest(step.service)
    own = (links[-1] ^ digest(step.trace_id), links[0] ^ digest(step.service, step.instrumentor))
    return (*own, *(link ^ service for link in links))
