"""The largest and most awkward steps, for `engine.py`. Each case is a few spans of one session."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from loopstop_detection.span import Span

Attributes = dict[str, object]

_CHANCE = random.Random(1)
_WORDS = ["".join(_CHANCE.choices("etaoinshrdlu", k=_CHANCE.randint(2, 9))) for _ in range(5000)]
_LAPS = 4


@dataclass(frozen=True)
class Case:
    make: Callable[[int], Iterator[Attributes]]
    # How many of its first spans only set the scene.
    untimed: int = 0

    def spans(self, size: int) -> list[Span]:
        starts = count(1_800_000_000 * 10**9, 10**9)
        return [
            Span("a" * 32, f"{start_ns:016x}", "b" * 16, "", start_ns, start_ns + 10**9, attributes, {})
            for start_ns, attributes in zip(starts, self.make(size), strict=False)
        ]


def _prose(size: int) -> str:
    return " ".join(_CHANCE.choices(_WORDS, k=size // 6))[:size]


def _log(size: int) -> str:
    line = "2027-01-15T08:{:02}:07Z request 3f9a{:06x} took {} ms\n"
    return "".join(line.format(n % 60, _CHANCE.getrandbits(24), n % 900) for n in range(size // 52))


def _rows(size: int) -> str:
    rows = [
        {"title": _prose(30), "id": n, "score": _CHANCE.random(), "open": True} for n in range(size // 100)
    ]
    return json.dumps({"rows": rows})


def _chinese(size: int) -> str:
    return "".join(map(chr, _CHANCE.choices(range(0x4E00, 0x5E00), k=size // 3)))


def _tool(arguments: str, result: str) -> Attributes:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "fetch",
        "gen_ai.tool.call.arguments": arguments,
        "gen_ai.tool.call.result": result,
    }


def _call(number: int, arguments: object) -> Attributes:
    part = {"type": "tool_call", "id": f"call_{number}", "name": "fetch", "arguments": arguments}
    return {"role": "assistant", "parts": [part]}


def _said(role: str, text: str) -> Attributes:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def _model(sent: list[Attributes], said: Attributes) -> Attributes:
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.usage.input_tokens": 2000,
        "gen_ai.input.messages": json.dumps(sent),
        "gen_ai.output.messages": json.dumps([said]),
    }


def _results(make: Callable[[int], str]) -> Callable[[int], Iterator[Attributes]]:
    """One call to ever other results, which is when they are searched for noise."""
    return lambda size: (_tool('{"page": "news"}', make(size)) for _ in range(_LAPS))


def _arguments(make: Callable[[int], str]) -> Callable[[int], Iterator[Attributes]]:
    def laps(size: int) -> Iterator[Attributes]:
        for number in range(_LAPS):
            arguments = make(size)
            yield _model([_said("user", "Write it.")], _call(number, json.loads(arguments)))
            yield _tool(arguments, "saved")

    return laps


def _history(size: int) -> Iterator[Attributes]:
    """Each call of it brought 1 KB."""
    sent, calls = [_said("user", "Find out.")], size // 1250
    for number in range(calls + _LAPS):
        said = _call(number, {"query": _prose(30)})
        if number >= calls:
            yield _model(sent, said)
        result = {"type": "tool_call_response", "id": f"call_{number}", "response": _prose(1000)}
        sent += [said, {"role": "tool", "parts": [result]}]


def _hints(size: int) -> Iterator[Attributes]:
    """As long as a result can be and still be searched for a hint."""
    for _ in range(_LAPS):
        yield _tool(json.dumps({"query": _prose(size // 128)}), f"Search again. {_log(size // 128)}")


def _prompts(size: int) -> Iterator[Attributes]:
    return (_model([_said("user", _prose(size))], _said("assistant", "Yes.")) for _ in range(_LAPS))


def _replies(size: int) -> Iterator[Attributes]:
    return (_model([_said("user", "Go on.")], _said("assistant", _prose(size))) for _ in range(_LAPS))


CASES = {
    "result: prose": Case(_results(_prose)),
    "result: a log": Case(_results(_log)),
    "result: JSON rows": Case(_results(_rows)),
    "result: Chinese": Case(_results(_chinese)),
    "result: a failure": Case(_results(lambda size: f"Error: {_log(size)}")),
    "result: a hint, 1/128 the size": Case(_hints),
    "arguments: a file": Case(
        _arguments(lambda size: json.dumps({"path": "a.txt", "content": _prose(size)}))
    ),
    "arguments: JSON rows": Case(_arguments(_rows)),
    "prompt": Case(_prompts),
    "reply": Case(_replies),
    "history that goes on": Case(_history, untimed=1),
    "history never seen before": Case(_history),
}
