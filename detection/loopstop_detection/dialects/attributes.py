"""Reading attributes whose types cannot be trusted."""

from collections.abc import Iterable, Mapping
from typing import Any

from loopstop_detection.span import Attributes
from loopstop_detection.text import HIDDEN, canonical, digest, encodable, is_placeholder, parse_json

# Above the context of any model, and far below what would use up a default budget.
MAX_TOKENS = 20_000_000
# Asking whether something is a Mapping is slow, and nearly all are dicts.
MAPPINGS = (dict, Mapping)


def name(attributes: Attributes, *keys: str) -> str:
    """The first of these attributes that can serve as a name or id."""
    for key in keys:
        if key not in attributes:
            continue
        value = attributes[key]
        if isinstance(value, str):
            if value:
                return value if value.isascii() else encodable(value)
        elif isinstance(value, int) and not isinstance(value, bool):
            return str(value)
    return ""


def count(attributes: Attributes, *keys: str, most: int = MAX_TOKENS) -> int | None:
    """The first of these attributes that is a plausible count."""
    for key in keys:
        if key not in attributes:
            continue
        value = attributes[key]
        if type(value) is int and 0 <= value <= most:
            return value
        if isinstance(value, str) and value.isdecimal() and len(value) < 16:
            value = int(value)
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= most:
            return int(value)
    return None


def record(value: object) -> Mapping[str, Any]:
    """An object that came either structured or as JSON text. Anything else is an empty one."""
    if isinstance(value, str):
        value = parse_json(value)
    return value if isinstance(value, MAPPINGS) else {}


def records(value: object) -> list[Mapping[str, Any]]:
    """The objects in a list that came either structured or as JSON text."""
    if isinstance(value, str):
        value = parse_json(value)
    if not isinstance(value, (list, tuple)):
        return []
    return [item for item in value if isinstance(item, MAPPINGS)]


def numbered(attributes: Attributes, prefix: str) -> list[dict[str, Any]]:
    """Undo flattening: `prefix.0.a` and `prefix.1.a` become two records with the key `a`."""
    found: dict[int, dict[str, Any]] = {}
    start = len(prefix) + 1
    for key, value in attributes.items():
        if key.startswith(prefix):
            index, _, rest = key[start:].partition(".")
            if index.isdecimal() and len(index) < 10:
                found.setdefault(int(index), {})[rest] = value
    return [found[index] for index in sorted(found)]


def words(parts: Iterable[object]) -> str:
    """A message's text, which is hidden as a whole if any part of it is absent or hidden."""
    texts = []
    for part in parts:
        if part is None or is_placeholder(text := str(part)):
            return HIDDEN
        texts.append(text)
    return "".join(texts)


def media(part: object) -> str:
    """Text that stands for an image or a file, so that two of them differ."""
    return f"[media_{digest(canonical(part) or ''):x}]"
