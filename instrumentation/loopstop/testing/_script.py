"""The words that a script is written in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What the model answers. Any `status` but 200 is an HTTP error.

    It takes `seconds` to do so, which a stream spends after its first event.
    """

    text: str = ""
    calls: Sequence[Call] = ()
    seconds: float = 0
    status: int = 200


def say(text: str) -> Reply:
    """A reply in words, with no tool call."""
    return Reply(text=text)


def call(name: str, /, **arguments: Any) -> Reply:
    """A reply that calls one tool."""
    return Reply(calls=[Call(name, arguments)])


@dataclass(frozen=True)
class ModelRequest:
    """A request. `body` is as it came, and `messages` are as in Chat Completions, whatever the API."""

    body: Mapping[str, Any]
    messages: list[dict[str, Any]]

    @property
    def model(self) -> str:
        return str(self.body.get("model", ""))

    @property
    def prompt(self) -> str:
        """The last thing that the user said."""
        return next((str(m.get("content")) for m in reversed(self.messages) if m.get("role") == "user"), "")

    @property
    def step(self) -> int:
        """How many replies the conversation has had already."""
        return sum(message.get("role") == "assistant" for message in self.messages)
