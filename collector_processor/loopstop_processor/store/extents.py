"""Bounding how much of a session is read back, since a runaway's spans may be more than memory holds."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from loopstop_processor.store.reader import Reader, StoredSpan

_SIZES = """
    SELECT toUnixTimestamp64Nano(ended_at), size FROM spans WHERE session_id IN {names:Array(String)}
    ORDER BY ended_at DESC LIMIT {most:UInt64}
"""
_LATEST = "ended_at >= fromUnixTimestamp64Nano({since:Int64}) ORDER BY ended_at DESC LIMIT {most:UInt64}"


@dataclass(frozen=True, slots=True)
class Extent:
    spans: int
    # Bytes of protobuf, with the history that each span resends.
    size: int

    def __add__(self, other: "Extent") -> "Extent":
        return Extent(self.spans + other.spans, self.size + other.size)

    def fits(self, limit: "Extent") -> bool:
        return self.spans <= limit.spans and self.size <= limit.size


def extents(reader: Reader, names: Iterable[str]) -> dict[str, Extent]:
    """What is stored under each of these names, if anything is. Copies count until a merge drops them."""
    query = (
        "SELECT session_id, count(), sum(size) FROM spans WHERE session_id IN {names:Array(String)} "
        "GROUP BY session_id"
    )
    return {name: Extent(spans, size) for name, spans, size in reader.among(query, names)}


def latest(reader: Reader, names: list[str], limit: Extent) -> tuple[Iterator[StoredSpan], bool]:
    """As many of the last spans under these names as fit, and one at least. Also says if they are all."""
    sizes = sorted(reader.among(_SIZES, names, most=limit.spans + 1), reverse=True)
    fitting = bisect_right(list(accumulate(size for _, size in sizes[: limit.spans])), limit.size) or 1
    if fitting >= len(sizes):
        return reader.stored_spans(names), True
    return reader.some_spans(names, _LATEST, since=sizes[fitting - 1][0], most=fitting), False
