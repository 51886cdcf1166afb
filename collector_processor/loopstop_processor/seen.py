"""Telling a span from its copies."""

_SPANS_PER_GENERATION = 500_000


class Seen:
    """Remembers the keys of the latest spans, forgetting half of them at a time."""

    def __init__(self) -> None:
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def first_time(self, key: int) -> bool:
        if key in self._newer or key in self._older:
            return False
        if len(self._newer) >= _SPANS_PER_GENERATION:
            self._newer, self._older = set(), self._newer
        self._newer.add(key)
        return True

    def forget(self, keys: list[int]) -> None:
        self._newer.difference_update(keys)
        self._older.difference_update(keys)

    def note(self, keys: set[int]) -> None:
        if len(self._newer) >= _SPANS_PER_GENERATION:
            self._newer, self._older = set(), self._newer
        self._newer |= keys
