"""Comparing and showing text from traces, which may be anything at all."""

import json
import re
from typing import Any

import orjson
import xxhash

HIDDEN = "__REDACTED__"
# How Logfire's stand-in for a value begins.
SCRUBBED = "[Scrubbed due to "
MAX_JSON_VALUES = 2_000_000
_PLACEHOLDERS = frozenset({HIDDEN, "<REDACTED>", "[REDACTED]"})
# orjson reads an integer past 64 bits as a float, which would make two long ids equal.
_LONG_NUMBER = b" " + b"0" * 19
# Each digit as a zero, and what can stand before an integer as a space.
_SHAPES = bytes.maketrans(b"123456789:,[-\t\r\n", b"0" * 9 + b" " * 7)
# Parsing JSON and writing it again takes some milliseconds for this many characters.
LONGEST_RESPELLED = 1 << 18
_SURROGATE = re.compile("[\ud800-\udfff]")


def digest(*parts: str) -> int:
    return xxhash.xxh3_64_intdigest("\x1f".join(parts).encode("utf-8", "surrogatepass"))


def digest_after(before: int, text: str) -> int:
    """A digest of this text, and of all that `before` is the digest of."""
    return xxhash.xxh3_64_intdigest(text.encode("utf-8", "surrogatepass"), before)


def is_placeholder(text: str) -> bool:
    """Whether this is what an instrumentor puts in place of content that it hides."""
    return (len(text) < 16 and text in _PLACEHOLDERS) or text.startswith(SCRUBBED)


def parse_json(text: str) -> Any:
    """The value that this text holds, or None if it is not JSON."""
    if len(text) > MAX_JSON_VALUES and _holds_too_much(text):
        return None
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return _parse_leniently(text)


def _parse_leniently(text: str) -> Any:
    """Python's parser is slower, but takes the lone surrogates and NaN that Python's writer emits."""
    try:
        return None if len(text) > MAX_JSON_VALUES and _holds_too_much(text) else json.loads(text)
    except (ValueError, RecursionError):
        return None


def _holds_too_much(text: str) -> bool:
    """Three characters can take a hundred bytes once parsed. Marks within strings are counted too."""
    return text.count(",") + text.count("[") + text.count("{") > MAX_JSON_VALUES


def canonical(value: object, longest: float = LONGEST_RESPELLED) -> str | None:
    """One spelling for one content, whatever its key order and spacing. None when it was not captured."""
    if isinstance(value, str):
        if (len(value) < 16 and value in _PLACEHOLDERS) or _is_scrubbed(value):
            return None
        if len(value) > longest or not value.lstrip().startswith(("{", "[")):
            return value
        has_long_number = _LONG_NUMBER in value.encode("utf-8", "surrogatepass").translate(_SHAPES)
        parsed = _parse_leniently(value) if has_long_number else parse_json(value)
        if parsed is None:
            return value
        value = parsed
    if value is None:
        return None
    try:
        text = orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()
        return None if _is_scrubbed(text) else text
    except TypeError:
        pass
    try:
        return json.dumps(value, sort_keys=True, separators=(",", ":"), default=repr)
    except (TypeError, ValueError, RecursionError):
        return None


def _is_scrubbed(text: str) -> bool:
    # One character is found twenty times as fast as several.
    return "[" in text and SCRUBBED in text


def holds_any(text: str, clues: tuple[str, ...]) -> bool:
    # Twice as fast as `any`, on a short text.
    for clue in clues:  # noqa: SIM110
        if clue in text:
            return True
    return False


def encodable(text: str) -> str:
    """The text without lone surrogates, which protobuf, ClickHouse and UTF-8 all refuse."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def printable(text: str, limit: int | None = None) -> str:
    """The text on one line, with control characters spelled out so that no terminal obeys them."""
    if limit is not None and len(text) > limit:
        text = text[: limit - 1] + "…"
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
