"""Reading a call's arguments: which changes make it other work, and which only make it look so."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from loopstop_detection.novelty.words import words
from loopstop_detection.text import canonical, parse_json

# Longer arguments are a payload: any change to them is new work.
LONGEST_QUERY = 600

_NONCE_NAMES = r"nonce|idempotency.?key|cache.?bust\w{0,3}|attempt|retry(?:.?count)?|_"
_NONCE_KEY = re.compile(rf"(?:x-)?(?:{_NONCE_NAMES})", re.IGNORECASE)
_ANY_NONCE_KEY = re.compile(rf'"(?:x-)?(?:{_NONCE_NAMES}|request.?id)":', re.IGNORECASE)
_REQUEST_ID = re.compile(r"(?:x-)?request.?id", re.IGNORECASE)
_RANDOM_ID = 16
# To some tools these are the target or the payload, so they are noise only where nothing comes of them.
_INCIDENTAL_KEY = re.compile(
    r"thoughts?|thinking|reason(?:ing)?|explanation|rationale|description"
    r"|(?:x-)?(?:request|trace|correlation).?id|timestamp|ts",
    re.IGNORECASE,
)
_NONCE_IN_URL = re.compile(r"([?&](?:_|v|t|ts|cb|rand|random|timestamp)=)[\d.]+\b|([?&]nonce=)[\w-]+")
_QUERY_KEY = re.compile(
    r"q|(?>\w*?(?:query|question|search|keyword|term|requ[eê]te|关键词|查询))\w*+", re.IGNORECASE
)
_KNOB_KEY = re.compile(
    r"[a-z_]{1,3}|max\w*+"
    r"|(?>\w*?(?:page|offset|limit|size|count|top_k|timeout|seed|depth|version|start|skip|wait|delay))\w*+",
    re.IGNORECASE,
)
_SHORT_TARGET_KEYS = frozenset(
    {"id", "no", "pr", "row", "key", "sku", "uid", "pid", "job", "day", "to", "x", "y"}
)
_TAKES = re.compile(r"(?:^|[\W_])(?:next|pop|dequeue|take|claim|receive|pull|drain|consume)|Next")
_FILLERS = frozenset(
    {"what", "which", "when", "where", "doe", "your", "have", "with", "that", "thi", "there", "about", "from"}
    | {
        "quel",
        "quelle",
        "comment",
        "pour",
        "dan",
        "avec",
        "votre",
        "vou",
        "什么",
        "是否",
        "怎么",
        "如何",
        "你们",
    }
)
_CODE = re.compile(r"[(){}\[\]=;<>|/\\$`*\n]")
_NUMBER = re.compile(r"\b[^\W\d]*+\d\w*")
# What is tacked on to a query to make it look new.
_PADDING = frozenset(
    {"best", "latest", "new", "official", "guide", "detail", "detailed", "overview", "summary", "full"}
    | {
        "complete",
        "comprehensive",
        "explained",
        "info",
        "information",
        "update",
        "updated",
        "today",
        "recent",
    }
    | {"exact", "example", "tutorial", "officiel", "complet", "détaillé", "résumé", "récent", "actualité"}
    | {"最新", "详细", "详情", "官方", "完整", "汇总", "指南", "公式", "詳細"}
)

Fields = dict[str, Any]
_PLAIN = frozenset({str, int, float, bool, list})


def without_nonces(arguments: str, is_made_up: Callable[[str], bool]) -> str:
    """`is_made_up` judges a request id, which to some tools is the thing to act on."""
    if len(arguments) > 4 * LONGEST_QUERY:
        return arguments
    if "?" in arguments:
        arguments = _NONCE_IN_URL.sub(r"\1\2", arguments)
    if not _ANY_NONCE_KEY.search(arguments):
        return arguments
    kept = {key: value for key, value in fields(arguments).items() if not _NONCE_KEY.fullmatch(_leaf(key))}
    for key in [key for key in kept if _REQUEST_ID.fullmatch(_leaf(key))]:
        if len(kept) > 1 and len(str(kept[key])) >= _RANDOM_ID and is_made_up(str(kept[key])):
            del kept[key]
    return canonical(kept) or arguments


def sends_something(tool: str, arguments: str) -> bool | None:
    """False for a tool that takes the next thing from somewhere, True for a message or several values."""
    if _TAKES.search(tool):
        return False
    return " " in arguments or "," in arguments or not arguments.isascii() or None


def fields(arguments: str) -> Fields:
    """The arguments by name. Those in an object one level down, such as headers, are `outer/inner`."""
    parsed = parse_json(arguments) if arguments.startswith("{") else None
    if not isinstance(parsed, dict):
        return {"": arguments}
    if _PLAIN.issuperset(map(type, parsed.values())):
        return parsed
    flat: Fields = {}
    for key, value in parsed.items():
        flat |= {f"{key}/{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
    return {key: value for key, value in flat.items() if value is not None}


def _leaf(key: str) -> str:
    return key.rpartition("/")[2]


def strings(named: Fields) -> Iterator[str]:
    return (value for value in named.values() if isinstance(value, str))


def changed_keys(new: Fields, old: Fields) -> list[str]:
    return [key for key in new.keys() | old.keys() if new.get(key) != old.get(key)]


def is_incidental(key: str, named: Fields, sources: Iterable[str]) -> bool:
    """Whether this is narration or a stamp that the agent made up, beside the arguments that matter."""
    made_up = not any(str(named.get(key)) in source for source in sources)
    return len(named) > 1 and made_up and bool(_INCIDENTAL_KEY.fullmatch(_leaf(key)))


def is_query(key: str) -> bool:
    return bool(_QUERY_KEY.fullmatch(_leaf(key)))


def is_knob(key: str, new: object, old: object, sources: Iterable[str]) -> bool:
    """Whether only a number changed that names no target: a page, a limit, a URL's query."""
    if isinstance(new, int | float) and isinstance(old, int | float):
        told = abs(new) >= 100 and any(str(new) in source for source in sources)
        return _is_knob_key(_leaf(key)) and not told
    if not isinstance(new, str) or not isinstance(old, str) or "?" not in new:
        return False
    (new_path, _, new_query), (old_path, _, old_query) = new.partition("?"), old.partition("?")
    changed = set(new_query.split("&")) ^ set(old_query.split("&"))
    names_target = not all(_is_knob_key(pair.partition("=")[0]) for pair in changed)
    return (
        new_path == old_path and not names_target and _NUMBER.sub("", new_query) == _NUMBER.sub("", old_query)
    )


def _is_knob_key(key: str) -> bool:
    return (
        bool(_KNOB_KEY.fullmatch(key))
        and key.lower() not in _SHORT_TARGET_KEYS
        and not key.lower().endswith("_id")
    )


class Change:
    """How one text differs from an earlier one."""

    def __init__(self, new: str, old: str) -> None:
        self._new, self._old = words(new), words(old)
        self.is_prose = not _CODE.search(new)
        self.is_question = self.is_prose and min(len(self._new), len(self._old)) > 1
        new_set, old_set = set(map(_stem, self._new)), set(map(_stem, self._old))
        self._added = [word for word in self._new if _stem(word) not in old_set]
        self._removed = [word for word in self._old if _stem(word) not in new_set]
        self._shared = len(new_set & old_set)
        self.shares_a_topic = any(
            len(word) > 3 or not word.isalpha() or not word.isascii() for word in new_set & old_set - _FILLERS
        )
        self._smaller = min(len(new_set), len(old_set))

    def swaps_target(self, sources: Iterable[str]) -> bool:
        """Whether one name gave way to another: a number, a proper noun, or something the agent was told."""
        return all(
            any(_names_something(word, side, sources) for word in changed)
            for changed, side in ((self._added, self._new), (self._removed, self._old))
        )

    def is_rewording(self) -> bool:
        if self._shared < max(1, self._smaller / 2):
            return False
        if not self._added or not self._removed or not self.fills_a_template():
            return True
        return self.is_prose and any(_stem(word) in _PADDING for word in self._added + self._removed)

    def fills_a_template(self) -> bool:
        """Whether only one slot in fixed words changed, as in a batch of questions."""
        new, old = self._new, self._old
        head = _common_length(new, old)
        tail = _common_length(new[head:][::-1], old[head:][::-1])
        return head + tail > 0 and not set(new[head : len(new) - tail]) & set(old[head : len(old) - tail])


def _stem(word: str) -> str:
    return word.casefold().removesuffix("s") if word.isalpha() else word.casefold()


def _names_something(word: str, sentence: list[str], sources: Iterable[str]) -> bool:
    if any(character.isdigit() for character in word) or (word.istitle() and word not in (sentence[0], "I")):
        return True
    return (len(word) > 3 or not word.isascii()) and any(word in source for source in sources)


def _common_length(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
