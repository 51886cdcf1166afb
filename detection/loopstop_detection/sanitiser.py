"""Taking out of tool output the phrases that tell an agent to go round again."""

import copy
import json
import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import BaseModel

from loopstop_detection.novelty.words import UNSPACED, folded
from loopstop_detection.phrases import GO_ROUND_AGAIN, found_in
from loopstop_detection.text import encodable, parse_json

T = TypeVar("T")

MARKER = "[LOOP_PATTERN_REMOVED]"
_DEPTH = 64

# Scripts that are written without spaces have no word boundaries to respect.
_LETTER = rf"[^\W{UNSPACED}]"
# A hyphen or a slash joins a name or a path. The n of a spelled-out line break is no letter.
_WORD_START = rf"(?:(?<=\\[nrt]WORD)|(?<!{_LETTER}WORD)(?<!{_LETTER}[-/]WORD))"
_WORD_END = rf"(?![-/]?{_LETTER})"
# Folding leaves ASCII its length, and the common Han characters as they are.
_TO_FOLD = re.compile(r"[^\x00-\x7f\u4e00-\u9fff]")
_ESCAPED_SPACE = re.compile(r"\\(?<!\\\\)\\*+[nrtf]")
# A string need not close, so that no search fails after a long scan.
_JSON_STRING = re.compile(r'("(?:[^"\\]++|\\.)*+"?)(\s*+:)?')


class Sanitiser:
    """`removed` counts the phrases so far. What is given is never changed, and is copied only if need be."""

    def __init__(self, phrases: Iterable[str] = ()) -> None:
        self.removed = 0
        self._phrases = (*GO_ROUND_AGAIN, *filter(folded, phrases))
        self._done: dict[int, tuple[object, Any]] = {}

    def text(self, text: str) -> str:
        """JSON stays valid, and keeps its keys, numbers and layout."""
        is_json = text.lstrip().startswith(("{", "[", '"'))
        found = found_in(folded(text), self._phrases)
        if is_json and (found or self._may_hide_a_phrase(text)) and parse_json(text) is not None:
            return _JSON_STRING.sub(self._json_string, text)
        return self._prose(text, found) if found else text

    def value(self, value: T, depth: int = _DEPTH) -> T:
        """Text, and the text inside plain containers, dataclasses and pydantic models."""
        if isinstance(value, Enum | int | float | None) or not depth:
            return value
        if isinstance(value, str):
            clean: Any = self.text(value)
            return value if clean == value else str.__new__(type(value), clean)
        if id(value) not in self._done:
            # A value that holds itself meets itself here. Keeping it keeps its id from being reused.
            self._done[id(value)] = (value, value)
            self._done[id(value)] = (value, self._container(value, depth - 1))
        copied: T = self._done[id(value)][1]
        return copied

    def _container(self, value: Any, depth: int) -> Any:
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.value(item, depth) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            if isinstance(value, list):
                (copied := copy.copy(value))[:] = items
                return copied
            return getattr(value, "_make", type(value))(items)
        parts: Iterable[tuple[Any, Any]] = ()
        if isinstance(value, dict):
            parts = value.items()
        elif isinstance(value, BaseModel):
            parts = [*vars(value).items(), *(value.model_extra or {}).items()]
        elif is_dataclass(value) and not isinstance(value, type):
            parts = [(field.name, getattr(value, field.name, None)) for field in fields(value)]
        changes = {key: new for key, old in parts if (new := self.value(old, depth)) is not old}
        if not changes:
            return value
        if isinstance(value, BaseModel):
            return value.model_copy(update=changes)
        other: Any = copy.copy(value)
        for key, new in changes.items():
            # A dataclass may be frozen.
            (type(other).__setitem__ if isinstance(other, dict) else object.__setattr__)(other, key, new)
        return other

    def _json_string(self, match: re.Match[str]) -> str:
        literal, is_key = match.groups()
        if is_key or (clean := self.text(inner := json.loads(literal))) == inner:
            return match.group()
        return json.dumps(clean, ensure_ascii=literal.isascii() or encodable(clean) != clean)

    def _may_hide_a_phrase(self, text: str) -> bool:
        if "\\" not in text or "\\u" in text:
            return "\\" in text
        return bool(found_in(folded(_ESCAPED_SPACE.sub(" ", text).replace("\\", "")), self._phrases))

    def _prose(self, text: str, phrases: list[str]) -> str:
        plain = _Folded(text)
        matches = (match for phrase in phrases for match in _pattern(phrase).finditer(plain.text))
        pieces, done = [], 0
        # Of those that overlap, the first goes, and of those that start together, the longest.
        for match in sorted(matches, key=lambda one: (one.start(), -one.end())):
            if (start := plain.origin(match.start())) >= done:
                pieces += [text[done:start], MARKER]
                done = plain.origin(match.end())
                self.removed += 1
        return "".join([*pieces, text[done:]])


class _Folded:
    """A text as the detector folds it, but for its spacing, with the way back to each place in it."""

    def __init__(self, text: str) -> None:
        # From each of these places on, the original is ahead by so much.
        self._places, self._ahead = [0], [0]
        self.text = _TO_FOLD.sub(self._fold, text).lower()

    def origin(self, place: int) -> int:
        return place + self._ahead[bisect_right(self._places, place) - 1]

    def _fold(self, match: re.Match[str]) -> str:
        plain = _folded_character(match.group())
        if len(plain) != 1:
            self._ahead.append(self._ahead[-1] + 1 - len(plain))
            self._places.append(match.end() - self._ahead[-1])
        return plain


@lru_cache(maxsize=4096)
def _folded_character(character: str) -> str:
    return " " if character.isspace() else folded(character)


@lru_cache(maxsize=1024)
def _pattern(phrase: str) -> re.Pattern[str]:
    plain = folded(phrase)
    first, *rest = map(re.escape, plain.split())
    # Checked from behind the first word, since a pattern that opens with plain text is searched for quickly.
    start = _WORD_START.replace("WORD", first) if re.match(_LETTER, plain[0]) else ""
    end = _WORD_END if re.match(_LETTER, plain[-1]) else ""
    return re.compile(r"\s+".join([first + start, *rest]) + end)
