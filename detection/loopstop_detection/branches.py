"""Sorting a session's steps into branches: one agent at work on one conversation."""

from collections import Counter
from dataclasses import dataclass, field

from loopstop_detection.clocks import latest
from loopstop_detection.continuations import Continuations
from loopstop_detection.messages import History, ToolCall
from loopstop_detection.recent import keep
from loopstop_detection.step import Step
from loopstop_detection.text import canonical, digest

MAX_BRANCHES = 256
_KEYS = 4 * MAX_BRANCHES
_MAX_CALLS_PER_REPLY = 4096


@dataclass(slots=True, eq=False)
class Branch:
    trace_id: str
    run: str = ""
    # Whether another branch set this one to work. Its prompts then start no run.
    nested: bool = False
    depth: int = 0
    # The target of its last hand-off.
    holder: str = ""
    # The model step whose calls are now being made, and what it asked for.
    attempt: str = ""
    asked: list[str] = field(default_factory=list)
    awaited: list[ToolCall] = field(default_factory=list)
    # Ids and names of the calls since then that had spans.
    answered: list[tuple[str, str]] = field(default_factory=list)
    end_ns: int = 0
    # What its last request held, and whether the reply to it was captured.
    history: History | None = None
    heard_reply: bool = True
    said: int | None = None
    # Whether the attribute limit has cost it its last reply, and whether such steps ever overlapped here.
    cut_short: bool = False
    crowded: bool = False

    def awaiting(self, step: Step, by_id: bool) -> ToolCall | None:
        for call in self.awaited:
            if (call.id == step.call_id and call.id) if by_id else call.name == step.tool:
                return call
        return None

    def note_tool(self, step: Step) -> None:
        if call := self.awaiting(step, by_id=True) or self.awaiting(step, by_id=False):
            self.awaited.remove(call)
            if step.arguments is None:
                step.arguments = canonical(call.arguments)
            elif step.target and not step.stamp:
                # A framework may add its whole state, which never repeats, to what the model passed on.
                step.arguments = canonical(call.arguments) or step.arguments
        self.note_answered((call.id, call.name) if call else (step.call_id, step.tool))
        self.end_ns = latest(self.end_ns, step.end_ns)

    def note_answered(self, call: tuple[str, str]) -> None:
        if len(self.answered) == _MAX_CALLS_PER_REPLY:
            del self.answered[0]
        self.answered.append(call)

    def note_model(self, step: Step) -> None:
        self.trace_id, self.attempt = step.trace_id, step.span_id
        self.awaited = list(step.reply.calls) if step.reply else []
        self.asked = [call.id for call in self.awaited]
        self.answered.clear()
        self.history, self.heard_reply = step.turn.history if step.turn else None, step.reply is not None
        self.said = digest(says) if (says := step.says) else None
        self.cut_short = step.cut_short and not self.heard_reply
        self.crowded |= self.cut_short and step.start_ns < self.end_ns
        self.end_ns = latest(self.end_ns, step.end_ns)

    def calls_in_messages(self, step: Step) -> list[Step]:
        """Tool calls whose results this request carries, and that had no spans of their own."""
        answers = step.turn.answers if step.turn and not self._is_resent(step) else None
        if not answers or [(call.id, call.name) for call, _ in answers] == self.answered:
            return []
        recovered = []
        had_spans = Counter(name for _, name in self.answered)
        known = set(self.answered)
        # Calls known by their ids go first, so that the others cannot use up their spans.
        for call, result in sorted(answers, key=lambda pair: (pair[0].id, pair[0].name) not in known):
            if had_spans[call.name]:
                had_spans[call.name] -= 1
                continue
            implied = step.implied()
            implied.call_tool(call.name)
            implied.call_id = call.id
            implied.arguments, implied.result = canonical(call.arguments), canonical(result.content)
            if implied.target and not self.heard_reply and step.turn:
                # Only this request tells what was said along with the hand-off.
                implied.reply = step.turn.last_reply
                if implied.says and implied.arguments is not None:
                    implied.arguments = canonical({"arguments": call.arguments, "message": implied.says})
            recovered.append(implied)
        return recovered

    def skips_a_reply(self, step: Step) -> bool:
        """Whether this request answers some other reply than the last one seen here."""
        last_reply = step.turn.last_reply if step.turn else None
        if not last_reply or not self.asked:
            return False
        if last_reply.calls:
            return [call.id for call in last_reply.calls] != self.asked
        # smolagents sends a reply's words back without its calls.
        return digest(last_reply.text.strip()) != self.said

    def _is_resent(self, step: Step) -> bool:
        """A retry carries the same results again, and the tools did not run again."""
        return bool(step.turn and step.turn.history == self.history and not self.asked)


class Branches:
    """Parents arrive after their children, so nothing here leans on having seen one.

    In doubt a step gets a branch of its own: that can miss a loop, but cannot make one up.
    """

    def __init__(self) -> None:
        self._by_key: dict[tuple[str, ...], Branch] = {}
        self._awaiting: dict[Branch, None] = {}
        self._replies: Continuations[Branch] = Continuations(MAX_BRANCHES)
        # When each tool call that no reply was seen to ask for started, by trace and id.
        self._unasked: dict[tuple[str, str], int] = {}

    def of_model(self, step: Step) -> Branch:
        if step.stamp:
            return self._keyed(("stamp", step.stamp.branch), step)
        turn, family, agent = step.turn, _family(step), _agent(step)
        branch = continued = self._replies.claim(turn.continues) if turn else None
        if branch is None and step.compacted:
            branch = self._at_work(step)
        if branch is None and turn and turn.prompt:
            branch = self._for_task(step, f"{turn.system} {turn.prompt}")
        if branch is None:
            branch = self._by_key.get(family) or self._by_key.get(agent) or self._new(step)
        keep(self._by_key, family, branch, _KEYS)
        keep(self._by_key, agent, branch, _KEYS)
        if step.reply and not step.reply.calls:
            # It has answered. What next bears its name under another parent is another copy of it.
            del self._by_key[agent]
        if turn and (step.reply or continued):
            self._replies.offer(turn.history.links(step.reply) if step.reply else turn.continues, branch)
        if step.reply and step.reply.calls:
            keep(self._awaiting, branch, None, MAX_BRANCHES)
        else:
            self._awaiting.pop(branch, None)
        return branch

    def of_tool(self, step: Step) -> Branch:
        if step.stamp:
            return self._keyed(("stamp", step.stamp.branch), step)
        sibling = self._by_key.get(_family(step))
        for by_id in (True, False):
            if sibling and sibling.awaiting(step, by_id):
                return sibling
            for branch in self._awaiting:
                if branch.awaiting(step, by_id):
                    return branch
        if step.call_id:
            keep(self._unasked, (step.trace_id, step.call_id), step.start_ns, MAX_BRANCHES)
        alone = self._by_key.get(_agent(step))
        if sibling is None and alone and alone.cut_short and not alone.crowded:
            return alone
        return self._keyed(_family(step), step)

    def note_streamed_calls(self, step: Step, branch: Branch) -> None:
        """A stream's span can come long after tools that it asked for, which are judged by then."""
        for call in list(branch.awaited) if self._unasked else ():
            if self._unasked.pop((step.trace_id, call.id), -1) > step.start_ns:
                branch.awaited.remove(call)
                branch.note_answered((call.id, call.name))

    def _at_work(self, step: Step) -> Branch | None:
        branch = self._by_key.get(_family(step)) or self._by_key.get(_agent(step))
        return branch if branch and branch.asked and not branch.awaited else None

    def _for_task(self, step: Step, prompt: str) -> Branch:
        """An agent that has finished and is given the same task again goes on where it was."""
        key = ("task", step.actor, str(digest(prompt)))
        branch = self._by_key.get(key)
        if branch is None or branch.awaited or branch.end_ns > step.start_ns:
            branch = self._new(step)
        keep(self._by_key, key, branch, _KEYS)
        return branch

    def _keyed(self, key: tuple[str, ...], step: Step) -> Branch:
        branch = self._by_key.get(key) or self._new(step)
        keep(self._by_key, key, branch, _KEYS)
        return branch

    def _new(self, step: Step) -> Branch:
        nested = any(other.awaited and other.trace_id == step.trace_id for other in self._awaiting)
        return Branch(step.trace_id, nested=nested)


def _family(step: Step) -> tuple[str, ...]:
    return ("parent", step.trace_id if step.parent_id else "", step.parent_id, step.actor)


def _agent(step: Step) -> tuple[str, ...]:
    return ("agent", step.trace_id, step.actor)
