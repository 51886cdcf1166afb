"""What a model was sent and what it said, and the links by which one request continues another."""

from collections.abc import Sequence
from dataclasses import dataclass

from loopstop_detection.text import canonical, digest

Links = tuple[int, ...]

_SYSTEM_ROLES = ("system", "developer")


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: object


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
            parts.append(f"{call.id}{call.name}{canonical(call.arguments)}")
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
    # A digest of the first message, which every request of a conversation repeats. 0 if there is none.
    opening: int = 0

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "Turn":
        # System prompts are left out: they change with the time of day, and at a hand-off.
        spoken: list[Message] = []
        identities, system = [], []
        at = -1
        for message in messages:
            if message.role in _SYSTEM_ROLES:
                system.append(message.text)
                continue
            if message.role == "assistant":
                at = len(spoken)
            spoken.append(message)
            identities.append(message.identity())
        last_reply = spoken[at] if at >= 0 else None
        earlier = _history(identities[:at]) if at > 0 else _NO_HISTORY
        results: list[ToolResult] = []
        prompts = []
        for message in spoken[at + 1 :]:
            results += message.results
            if message.role == "user" and message.text:
                prompts.append(message.text)
        return cls(
            system=digest(*system),
            opening=digest(identities[0]) if identities else 0,
            characters=sum(map(len, identities + system)),
            history=_history(identities),
            earlier=earlier,
            shorter=_history(identities[:-1]) if len(spoken) > 1 else _NO_HISTORY,
            newest=spoken[-1] if spoken else None,
            last_reply=last_reply,
            answers=_pair(last_reply.calls, results) if last_reply else [],
            # Past the opening, earlier ones are prompts that were refused or failed.
            prompt="\n".join(prompts[-1:] if last_reply else prompts) or None,
            continues=earlier.links(last_reply) if last_reply else (),
        )


def first_reply(outputs: Sequence[Message]) -> Message:
    """The reply among a model's outputs. Some APIs put a message of reasoning, with no text, before it."""
    for message in outputs:
        if message.text or message.calls:
            return message
    return outputs[0]


def _history(identities: list[str]) -> History:
    return History(digest(*identities), digest(*identities[-1:]))


_NO_HISTORY = _history([])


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
