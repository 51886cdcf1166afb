"""The APIs that the scripted model speaks, one file for each."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from loopstop.testing._script import Reply

Record = dict[str, Any]


@dataclass(frozen=True)
class Completion:
    """A reply as it is served."""

    serial: int
    model: str
    reply: Reply
    input_tokens: int
    output_tokens: int

    def calls(self) -> list[tuple[str, str, str]]:
        """Each call's id, name, and arguments as JSON."""
        return [
            (f"call_{self.serial}_{index}", call.name, json.dumps(dict(call.arguments)))
            for index, call in enumerate(self.reply.calls)
        ]


class Api(Protocol):
    def messages(self, body: Mapping[str, Any]) -> list[Record]:
        """The request's messages, as Chat Completions would have them."""

    def whole(self, completion: Completion) -> Record: ...

    def events(self, completion: Completion, body: Mapping[str, Any]) -> Iterator[Record | str]: ...


def assistant(text: str, calls: list[tuple[str, str, str]]) -> Record:
    asked = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls
    ]
    message = {"role": "assistant", "content": text or None if calls else text}
    return {**message, "tool_calls": asked} if calls else message


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return str(content or "")


def pieces(text: str) -> list[str]:
    return [text[start : start + 16] for start in range(0, len(text), 16)]
