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
        if self.calls:
            return "".join(f"{call.id}{call.name}{canonical(call.arguments)}" for call in self.calls)
        if self.results:
            return "".join(
                f"{r.call_id}{r.content if isinstance(r.content, str) else canonical(r.content)}"
                for r in self.results
            )
        return self.text.strip()


@dataclass(slots=True, frozen=True)
class History:
    """Digests of a list of messages: of all of it, and of its last message."""

    whole: int
    last: int

    def links(self, reply: Message) -> Links:
        """Names for "this history, then this reply", the surest first."""
        said = reply.identity()
        exact = digest("exact", str(self.whole), said)
        if not any(call.id for call in reply.calls):
            return (exact,)
        # An agent that trims or rewrites its history still sends back the calls that it answers.
        return (exact, digest("tail", str(self.last), said), digest("calls", said))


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

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "Turn":
        # System prompts are left out: they change with the time of day, and at a hand-off.
        spoken = [message for message in messages if message.role not in _SYSTEM_ROLES]
        identities = [message.identity() for message in spoken]
        at = next((i for i in reversed(range(len(spoken))) if spoken[i].role == "assistant"), -1)
        last_reply, since = spoken[at] if at >= 0 else None, spoken[at + 1 :]
        earlier = _history(identities[: max(at, 0)])
        results = [result for message in since for result in message.results]
        prompts = [message.text for message in since if message.role == "user" and message.text]
        system = [message.text for message in messages if message.role in _SYSTEM_ROLES]
        return cls(
            system=digest(*system),
            characters=sum(map(len, identities + system)),
            history=_history(identities),
            earlier=earlier,
            shorter=_history(identities[:-1]),
            newest=spoken[-1] if spoken else None,
            last_reply=last_reply,
            answers=_pair(last_reply.calls, results) if last_reply else [],
            # Past the opening, earlier ones are prompts that were refused or failed.
            prompt="\n".join(prompts[-1:] if last_reply else prompts) or None,
            continues=earlier.links(last_reply) if last_reply else (),
        )


def first_reply(outputs: Sequence[Message]) -> Message:
    """The reply among a model's outputs. Some APIs put a message of reasoning, with no text, before it."""
    return next((message for message in outputs if message.text or message.calls), outputs[0])


def _history(identities: list[str]) -> History:
    return History(whole=digest(*identities), last=digest(*identities[-1:]))


def _pair(calls: Sequence[ToolCall], results: list[ToolResult]) -> list[tuple[ToolCall, ToolResult]]:
    """Match by id, and in order among equal ids: local models give every call the same one, or none."""
    by_id: dict[str, list[ToolCall]] = {}
    for call in reversed(calls):
        by_id.setdefault(call.id, []).append(call)
    if not any(result.call_id in by_id for result in results):
        return list(zip(calls, results, strict=False))
    return [(by_id[result.call_id].pop(), result) for result in results if by_id.get(result.call_id)]
