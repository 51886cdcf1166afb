"""Putting a signature in the place of each secret, and changing nothing else."""

import json
import re
from collections.abc import Collection, Mapping, Sequence

from loopstop._internal.privacy import recognition
from loopstop._internal.signing import sign
from loopstop_detection.recent import Recent
from loopstop_detection.seals import MASK
from loopstop_detection.text import encodable, parse_json

_MAX_NESTING = 8
_CACHE_BYTES = 1 << 20
_ENTRY_BYTES = 100
_HARMLESS_TEXTS = 256
# Within a string its quotes would be escaped, and no name carries over from one object to the next.
_NEXT_MESSAGE = '},{"role":'

# A string need not close, so that no search fails after a long scan.
_SCALAR = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+"?|-?\d[\d.eE+-]*+)')
_JSON_OPENING = re.compile(r'\s*+[{\["]')
# The words that messages are built of. A user's pattern that took these would make every reply look empty.
_GRAMMAR = frozenset(
    {"role", "parts", "type", "content", "text", "id", "name", "arguments", "response", "result", "reasoning"}
    | {"tool_call", "tool_call_response", "system", "developer", "user", "assistant", "tool"}
)
_QUOTED_GRAMMAR = {f'"{word}"': f'"{word}"' for word in _GRAMMAR}


class Masker:
    """For one thread at a time."""

    def __init__(self, patterns: Sequence[re.Pattern[str]] = ()) -> None:
        self._patterns = patterns
        # Each model span resends the history. By hash, so that no secret is kept. None is "unchanged".
        self._messages: dict[int, str | None] = {}
        self._cached_bytes = 0
        # Names come on every span, and a result on its own span and then in the history.
        self._harmless: Recent[int, None] = Recent(_HARMLESS_TEXTS)

    def value(self, name: str, value: object, spared: Collection[str] = ()) -> object:
        """An attribute's value, which may be structured. The `spared` names stay where they stand alone."""
        if isinstance(value, str):
            if recognition.names_a_secret(name, value):
                return _mask(value)
            return value if value in spared or value in _GRAMMAR else self.text(value, spared)
        if isinstance(value, bytes):
            return self.text(value.decode("latin-1")).encode("latin-1", "replace")
        if isinstance(value, Mapping):
            return {self.value("", key): self.value(str(key), item, spared) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self.value(name, item, spared) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return value

    def text(self, text: str, spared: Collection[str] = (), nesting: int = 0) -> str:
        if nesting < _MAX_NESTING and _JSON_OPENING.match(text) and parse_json(text) is not None:
            quoted = frozenset(f'"{name}"' for name in spared)
            if nesting or not text.startswith('[{"role":'):
                return self._json(text, quoted, nesting)
            messages = text[len('[{"role":') :].split(_NEXT_MESSAGE)
            masked = [self._message(message, quoted) for message in messages]
            return text if masked == messages else '[{"role":' + _NEXT_MESSAGE.join(masked)
        return self._plain(text)

    def _message(self, rest: str, spared: frozenset[str]) -> str:
        """`rest` is what follows its first key."""
        if (key := hash(rest)) not in self._messages:
            masked = self._json(rest, frozenset(), 0)
            self._cached_bytes += _ENTRY_BYTES + (len(masked) if masked != rest else 0)
            if self._cached_bytes > _CACHE_BYTES:
                self._messages, self._cached_bytes = {}, 0
            self._messages[key] = None if masked == rest else masked
        if (known := self._messages[key]) is None:
            return rest
        takes_a_spared_name = any(rest.count(name) != known.count(name) for name in spared)
        return self._json(rest, spared, 0) if takes_a_spared_name else known

    def _json(self, document: str, spared: frozenset[str], nesting: int) -> str:
        """Scalar by scalar. Parsing and writing it again would round numbers and miss a repeated key."""
        pieces = _SCALAR.split(document)
        done = _QUOTED_GRAMMAR | {name: name for name in spared}
        name, in_list, key, named = "", False, "", ""
        for index in range(1, len(pieces), 2):
            before, scalar, after = pieces[index - 1 : index + 2]
            if name:
                joint = "".join(before.split())
                in_list = joint == ":[" or (in_list and joint == ",")
                name = name if in_list or joint == ":" else ""
            if name and recognition.names_a_secret(name, value := _decoded(scalar)):
                pieces[index] = f'"{_mask(value)}"'
            elif scalar in done:
                pieces[index] = done[scalar]
            else:
                pieces[index] = done[scalar] = self._scalar(scalar, nesting)
            if after.lstrip().startswith(":"):
                key = scalar[1:-1]
                # As in {"name": "API_KEY", "value": "..."}.
                label = named if key == "value" and "}" not in before else key
                name, in_list = (
                    label if label not in _GRAMMAR and recognition.is_secret_name(label) else "",
                    False,
                )
            else:
                named = scalar[1:-1] if key in ("name", "key") else ""
        return "".join(pieces)

    def _scalar(self, scalar: str, nesting: int) -> str:
        value = _decoded(scalar)
        harmless = value in _GRAMMAR or not (self._patterns or scalar.startswith('"'))
        masked = value if harmless else self.text(value, nesting=nesting + 1)
        return scalar if masked == value else json.dumps(masked, ensure_ascii=encodable(masked) != masked)

    def _plain(self, text: str) -> str:
        places: list[recognition.Place] = []
        if (key := hash(text)) not in self._harmless:
            places += recognition.places(text)
            places += (at.span() for one in self._patterns for at in one.finditer(text) if at.group())
        if not places:
            self._harmless[key] = None
            return text
        merged: list[list[int]] = []
        for start, end in sorted(places):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(end, merged[-1][1])
            else:
                merged.append([start, end])
        pieces: list[str] = []
        done = 0
        for start, end in merged:
            pieces += (text[done:start], _mask(text[start:end]))
            done = end
        return "".join((*pieces, text[done:]))


def _mask(secret: str) -> str:
    return f"{MASK}{sign(secret)}]"


def _decoded(scalar: str) -> str:
    if not scalar.startswith('"'):
        return scalar
    return str(parse_json(scalar)) if "\\" in scalar else scalar[1:-1]
