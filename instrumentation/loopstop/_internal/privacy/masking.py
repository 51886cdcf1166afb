"""Putting a signature in the place of each secret, and changing nothing else."""

import json
import re
from collections.abc import Collection, Mapping, Sequence

from loopstop._internal.privacy import recognition
from loopstop._internal.signing import sign
from loopstop_detection.seals import MASK
from loopstop_detection.text import encodable, parse_json

_MAX_NESTING = 8
_CACHE_BYTES = 4 << 20
_ENTRY_BYTES = 100

# A string need not close, so that no search fails after a long scan.
_SCALAR = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+"?|-?\d[\d.eE+-]*+)')
_JSON_OPENING = re.compile(r'\s*+[{\["]')
# The words that messages are built of. A user's pattern that took these would make every reply look empty.
_GRAMMAR = frozenset(
    {"role", "parts", "type", "content", "text", "id", "name", "arguments", "response", "result", "reasoning"}
    | {"tool_call", "tool_call_response", "system", "developer", "user", "assistant", "tool"}
)


class Masker:
    """For one thread at a time."""

    def __init__(self, patterns: Sequence[re.Pattern[str]] = ()) -> None:
        self._patterns = patterns
        # Each model span resends the history. By hash, so that no secret is kept. None is "unchanged".
        self._scalars: dict[int, str | None] = {}
        self._cached_bytes = 0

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
            return self._json(text, {f'"{name}"' for name in spared}, nesting)
        return self._plain(text)

    def _json(self, document: str, spared: set[str], nesting: int) -> str:
        """Scalar by scalar. Parsing and writing it again would round numbers and miss a repeated key."""
        pieces = _SCALAR.split(document)
        name, in_list, key, named = "", False, "", ""
        for index in range(1, len(pieces), 2):
            before, scalar, after = pieces[index - 1 : index + 2]
            if name:
                joint = "".join(before.split())
                in_list = joint == ":[" or (in_list and joint == ",")
                name = name if in_list or joint == ":" else ""
            if name and recognition.names_a_secret(name, value := _decoded(scalar)):
                pieces[index] = f'"{_mask(value)}"'
            elif scalar not in spared:
                pieces[index] = self._scalar(scalar, nesting)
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
        key = hash(scalar)
        if key in self._scalars:
            return self._scalars[key] or scalar
        value = _decoded(scalar)
        harmless = value in _GRAMMAR or not (self._patterns or scalar.startswith('"'))
        masked = value if harmless else self.text(value, nesting=nesting + 1)
        written = None if masked == value else json.dumps(masked, ensure_ascii=encodable(masked) != masked)
        self._cached_bytes += _ENTRY_BYTES + len(written or "")
        if self._cached_bytes > _CACHE_BYTES:
            self._scalars, self._cached_bytes = {}, 0
        else:
            self._scalars[key] = written
        return written or scalar

    def _plain(self, text: str) -> str:
        places = list(recognition.places(text))
        places += (found.span() for one in self._patterns for found in one.finditer(text) if found.group())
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
