"""Reading a call's arguments: which changes make it other work, and which only make it look so."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from loopstop_detection.novelty.words import words
from loopstop_detection.text import canonical, parse_json

# Longer arguments are a payload: any change to them is new work.
LONGEST_QUERY = 600

_NONCE_NAMES = (
    r"nonce|idempotency.?key|cache.?bust\w{0,3}|attempt|retry(?:.?count)?|(?:trace|correlation).?id"
)
_NONCE_KEY = re.compile(rf"{_NONCE_NAMES}|_", re.IGNORECASE)
# These name a target in some tools, so they count as nonces only where the agent made their values up.
_DOUBTFUL_KEY = re.compile(r"request.?id|timestamp|ts", re.IGNORECASE)
_ANY_NONCE_KEY = re.compile(rf'"(?:{_NONCE_NAMES}|_|request.?id|timestamp|ts)":', re.IGNORECASE)
_NONCE_IN_URL = re.compile(r"([?&](?:_|v|t|ts|cb|rand|random|timestamp)=)[\d.]+\b|([?&]nonce=)[\w-]+")
_NARRATION_KEY = re.compile(r"thoughts?|thinking|reason(?:ing)?|explanation|rationale|description")
_QUERY_KEY = re.compile(r"q|\w*(?:query|question|search|keywords?|terms?)\w*", re.IGNORECASE)
_TARGET_KEY = re.compile(r"\w*(?:id|ids|key|code|number|index|name|path|file|sku|to)", re.IGNORECASE)
_CODE = re.compile(r"[(){}\[\]=;<>|/\\$`*\n]")
_NUMBER = re.compile(r"\w*\d\w*")

Fields = dict[str, Any]


def without_nonces(arguments: str, sources: Iterable[str]) -> str:
    if len(arguments) > 4 * LONGEST_QUERY:
        return arguments
    if "?" in arguments:
        arguments = _NONCE_IN_URL.sub(r"\1\2", arguments)
    if not _ANY_NONCE_KEY.search(arguments):
        return arguments
    named = fields(arguments)
    kept = {key: value for key, value in named.items() if not _NONCE_KEY.fullmatch(key)}
    sure = {key: value for key, value in kept.items() if not _is_made_up(key, value, sources)}
    return canonical(sure or kept) or arguments


def _is_made_up(key: str, value: object, sources: Iterable[str]) -> bool:
    text = str(value)
    return bool(_DOUBTFUL_KEY.fullmatch(key)) and len(text) >= 8 and not any(text in s for s in sources)


def fields(arguments: str) -> Fields:
    parsed = parse_json(arguments) if arguments.startswith("{") else None
    if not isinstance(parsed, dict):
        return {"": arguments}
    return {key: value for key, value in parsed.items() if value is not None}


def strings(named: Fields) -> Iterator[str]:
    return (value for value in named.values() if isinstance(value, str))


def changed_keys(new: Fields, old: Fields) -> list[str]:
    return [key for key in new.keys() | old.keys() if new.get(key) != old.get(key)]


def is_narration(key: str) -> bool:
    return bool(_NARRATION_KEY.fullmatch(key))


def is_prose(text: str) -> bool:
    return not _CODE.search(text)


def is_query(key: str) -> bool:
    return bool(_QUERY_KEY.fullmatch(key))


def is_knob(key: str, new: object, old: object) -> bool:
    """Whether only a number changed that names no target: a page, a limit, a URL's query."""
    if _TARGET_KEY.fullmatch(key):
        return False
    if isinstance(new, int | float) and isinstance(old, int | float):
        return True
    if not isinstance(new, str) or not isinstance(old, str) or "?" not in new:
        return False
    (new_path, _, new_query), (old_path, _, old_query) = new.partition("?"), old.partition("?")
    changed = set(new_query.split("&")) ^ set(old_query.split("&"))
    names_target = any(_TARGET_KEY.fullmatch(pair.partition("=")[0]) for pair in changed)
    return (
        new_path == old_path and not names_target and _NUMBER.sub("", new_query) == _NUMBER.sub("", old_query)
    )


class Change:
    """How one text differs from an earlier one."""

    def __init__(self, new: str, old: str) -> None:
        self._new, self._old = words(new), words(old)
        self._is_prose = is_prose(new)
        new_set, old_set = set(map(_stem, self._new)), set(map(_stem, self._old))
        self._added = [word for word in self._new if _stem(word) not in old_set]
        self._removed = [word for word in self._old if _stem(word) not in new_set]
        self.shared = len(new_set & old_set)
        self._smaller = min(len(new_set), len(old_set))

    def swaps_target(self, sources: Iterable[str]) -> bool:
        """Whether one name gave way to another: a number, a proper noun, or something the agent was told."""
        return all(
            any(_names_something(word, side, sources) for word in changed)
            for changed, side in ((self._added, self._new), (self._removed, self._old))
        )

    def is_rewording(self) -> bool:
        if self.shared < max(1, self._smaller / 2):
            return False
        return not self._added or not self._removed or not self._fills_a_template()

    def _fills_a_template(self) -> bool:
        """One slot in fixed words is a batch of questions, unless it is a tail on a long phrase."""
        new, old = self._new, self._old
        head = _common_length(new, old)
        tail = _common_length(new[head:][::-1], old[head:][::-1])
        one_slot = not set(new[head : len(new) - tail]) & set(old[head : len(old) - tail])
        return one_slot and (tail > 0 or head < 3 or not self._is_prose)


def _stem(word: str) -> str:
    return word.casefold().removesuffix("s") if word.isalpha() else word.casefold()


def _names_something(word: str, sentence: list[str], sources: Iterable[str]) -> bool:
    if any(character.isdigit() for character in word) or (word.istitle() and word not in (sentence[0], "I")):
        return True
    return (len(word) > 3 or not word.isascii()) and any(word in source for source in sources)


def _common_length(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
