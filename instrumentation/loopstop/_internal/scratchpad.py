"""A conversation that is kept in one message, which grows by each reply and what came of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from loopstop_detection.messages import Message
from loopstop_detection.text import digest

# Room for a label, such as "Assistant:", before the reply.
_LEAD_CHARACTERS = 32


@dataclass(frozen=True)
class Scratchpad:
    length: int
    whole: int
    # Where each reply starts and ends.
    replies: tuple[tuple[int, int], ...] = ()


def read(messages: Sequence[Message], before: Scratchpad | None, reply: str) -> Scratchpad | None:
    """`before` and `reply` are of the request that the caller made last."""
    if not messages or messages[-1].role != "user" or any(one.role == "assistant" for one in messages):
        return None
    text = messages[-1].text
    if before and reply and digest(text[: before.length]) == before.whole:
        start = text.find(reply, before.length, before.length + _LEAD_CHARACTERS + len(reply))
        if start >= 0:
            return Scratchpad(len(text), digest(text), (*before.replies, (start, start + len(reply))))
    return Scratchpad(len(text), digest(text))


def unrolled(messages: Sequence[Message], scratchpad: Scratchpad) -> Sequence[Message]:
    """The same words, as the turns that they stand for."""
    text, turns, at = messages[-1].text, [], 0
    for start, end in scratchpad.replies:
        turns += [Message("user", text[at:start]), Message("assistant", text[start:end])]
        at = end
    return [*messages[:-1], *turns, Message("user", text[at:])]
