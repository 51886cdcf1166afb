"""Mappings that forget, which is how the engine's memory stays bounded."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(OrderedDict[K, V]):
    """Keeps the `limit` keys that were written last."""

    __slots__ = ("limit",)

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def __setitem__(self, key: K, value: V) -> None:
        _set(self, key, value)
        self.move_to_end(key)
        if len(self) > self.limit:
            self.popitem(last=False)

    def fetch(self, key: K, new: Callable[[], V]) -> V:
        """Its value, or else a new one. This counts as writing it."""
        if (value := self.get(key)) is None:
            value = self[key] = new()
        else:
            self.move_to_end(key)
        return value


_set = OrderedDict.__setitem__


def keep(table: dict[K, V], key: K, value: V, limit: int) -> None:
    """The same for a plain dict, at a third of the cost. Only for small limits: it scans for the oldest."""
    if key in table:
        del table[key]
    elif len(table) >= limit:
        del table[next(iter(table))]
    table[key] = value
