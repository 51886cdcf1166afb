"""Spoiling sound JSON in the way that some bytes say, so that any fuzzer can steer it."""

import json
from contextlib import suppress
from itertools import chain, repeat

ODD = (
    *(None, True, 0, -1, 2**31, 2**64, 10**30, 0.5, float("nan"), float("inf")),
    *("", " ", "0", "²", "\ud83d", "\0", "[", "[{", "{}", "[]", '"', "null", "__REDACTED__", "[masked:"),
    *([], {}, [None], [[]], [{}], [1, "a"], {"type": []}, {"type": "text"}, {"role": "tool"}, {"": {}}),
)


class Choices:
    def __init__(self, data):
        self.rounds = len(data) // 5
        self._bytes = chain(data, repeat(0))

    def among(self, options):
        number = next(self._bytes) + (next(self._bytes) << 8 if len(options) > 256 else 0)
        return options[number % len(options)]


def mutated(document, choices):
    """JSON within strings is entered too."""
    holder = [_opened(document)]
    for _ in range(min(choices.rounds, 12)):
        places = list(_places(holder))
        owner, key = choices.among(places)
        match choices.among(("replace", "replace", "borrow", "remove", "wrap", "quote")):
            case "replace":
                owner[key] = _opened(choices.among(ODD))
            case "borrow":
                lender, at = choices.among(places)
                owner[key] = _opened(_closed(lender[at]))
            case "remove" if owner is not holder and not isinstance(owner, _Quoted):
                del owner[key]
            case "wrap":
                owner[key] = [owner[key]]
            case "quote":
                owner[key] = _Quoted([owner[key]])
    return _closed(holder[0])


class _Quoted(list):
    """Holds one value that is written as JSON text."""


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _opened(value):
    if isinstance(value, dict):
        return {key: _opened(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_opened(inner) for inner in value]
    if isinstance(value, str) and value.startswith(('{"', '[{"')):
        with suppress(ValueError):
            return _Quoted([_opened(json.loads(value))])
    return value


def _closed(value):
    if isinstance(value, _Quoted):
        return json.dumps(_closed(value[0]))
    if isinstance(value, dict):
        return {key: _closed(inner) for key, inner in value.items()}
    return [_closed(inner) for inner in value] if isinstance(value, list) else value
