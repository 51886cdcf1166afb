"""HTTP header fields, which each library holds in its own way."""

from collections.abc import Iterable


def by_name(headers: Iterable[tuple[object, object]]) -> dict[str, str]:
    """With names in lower case, and the values of a repeated name joined."""
    values: dict[str, list[str]] = {}
    for name, value in headers:
        values.setdefault(text(name).lower(), []).append(text(value))
    return {name: ",".join(parts) for name, parts in values.items()}


def text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
