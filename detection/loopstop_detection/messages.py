"""What a model was sent and what it said, and the links by which one request continues another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from loopstop_detection.text import canonical, digest, digest_after

Links = tuple[int, ...]
# What is kept of a list of messages to go on from: a `History`, and three more fields of a `Turn`.
Digested = tuple[int, int, int, int, int]
NO_MESSAGES: Digested = (0, 0, 0, 0, 0)

_SYSTEM_ROLES = ("system", "developer")


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: object
    _spelled: str = field(default="", init=False, repr=False, compare=False)

    def spelled(self) -> str:
        """Its name and arguments, the same whether those came as an object or as JSON text."""
        if not self._spelled:
            self._spelled = f"{self.name}{canonical(self.arguments, math.inf)}"
        return self._spelled


@dataclass(slots=True)
class ToolResult:
    call_id: str
    content: object


@dataclass(slots=True)
class Message:
    role: str
    text: str = ""
    calls: Sequence[ToolCall] = ()
    results: Sequence[ToolResult] = ()

    def identity(self) -> str:
        """What survives when a client sends this message back: many drop the words around a call."""
        parts = []
        for call in self.calls:
            parts.append(call.id + call.spelled())
        for result in () if parts else self.results:
            content = result.content
            parts.append(f"{result.call_id}{content if isinstance(content, str) else canonical(content)}")
        return "".join(parts) if parts else self.text.strip()


@dataclass(slots=True, unsafe_hash=True)
class History:
    """Digests of a list of messages: of all of it, and of its last message."""

    whole: int
    last: int

    def links(self, reply: Message) -> Links:
        """Names for "this history, then this reply", the surest first."""
        said = reply.identity()
        exact = digest("exact", str(self.whole), said)
        for call in reply.calls:
            if call.id:
                # An agent that trims or rewrites its history still sends back the calls that it answers.
                return (exact, digest("tail", str(self.last), said), digest("calls", said))
        return (exact,)


@dataclass(slots=True)
class Turn:
    """What one request adds to its conversation. The history before that is kept as digests only."""

    history: History
    # The history that `last_reply` answered.
    earlier: History
    # All but the newest message.
    shorter: History
    newest: Message | None
    last_reply: Message | None
    answers: list[tuple[ToolCall, ToolResult]]
    prompt: str | None
    continues: Links
    system: int
    characters: int
    # Of the first message, which every request of a conversation repeats.
    opening: int = 0

    @classmethod
    def of(cls, messages: Sequence[Message], before: Digested = NO_MESSAGES) -> "Turn":
        """`before` stands for messages ahead of these, which then have to hold a reply."""
        whole, last, system, characters, opening = before
        earlier = shorter = (whole, last)
        newest = last_reply = None
        since: list[Message] = []
        for message in messages:
            # System prompts are left out: they change with the time of day, and at a hand-off.
            if message.role in _SYSTEM_ROLES:
                system, characters = digest_after(system, message.text), characters + len(message.text)
                continue
            newest, shorter = message, (whole, last)
            if message.role == "assistant":
                last_reply, earlier, since = message, shorter, []
            else:
                since.append(message)
            identity = message.identity()
            last = digest_after(0, identity)
            opening = opening or last
            whole, characters = digest_after(whole, identity), characters + len(identity)
        results: list[ToolResult] = []
        prompts = []
        for message in since:
            results += message.results
            if message.role == "user" and message.text:
                prompts.append(message.text)
        answered = History(*earlier)
        return cls(
            system=system,
            characters=characters,
            opening=opening,
            history=History(whole, last),
            earlier=answered,
            shorter=History(*shorter),
            newest=newest,
            last_reply=last_reply,
            answers=_pair(last_reply.calls, results) if last_reply else [],
            # Past the opening, earlier ones are prompts that were refused or failed.
            prompt="\n".join(prompts[-1:] if last_reply else prompts) or None,
            continues=answered.links(last_reply) if last_reply else (),
        )

    def digested(self) -> Digested:
        return self.history.whole, self.history.last, self.system, self.characters, self.opening


def first_reply(outputs: Sequence[Message]) -> Message:
    """The reply among a model's outputs. Some APIs put a message of reasoning, with no text, before it."""
    for message in outputs:
        if message.text or message.calls:
            return message
    return outputs[0]


def _pair(calls: Sequence[ToolCall], results: list[ToolResult]) -> list[tuple[ToolCall, ToolResult]]:
    """Match by id, and in order among equal ids: local models give every call the same one, or none."""
    if len(calls) == len(results) == 1:
        return [(calls[0], results[0])]
    by_id: dict[str, list[ToolCall]] = {}
    for call in reversed(calls):
        by_id.setdefault(call.id, []).append(call)
    if not any(result.call_id in by_id for result in results):
        return list(zip(calls, results, strict=False))
    return [(by_id[result.call_id].pop(), result) for result in results if by_id.get(result.call_id)]
