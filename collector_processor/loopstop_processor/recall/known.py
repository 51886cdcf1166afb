"""Which names the store may hold, so that a session that is new costs no query."""

from array import array

from loopstop_detection.text import digest
from loopstop_processor.store.reader import Reader

# 8 MiB. With five million names, about one new name in eighty is taken for a known one.
_WORDS = 1 << 20
# The same sums as `_place`, so that the answer is no larger than the filter however many names there are.
_FILLED = """
    WITH xxh3({column}) AS hash, toUInt64(1) AS one
    SELECT hash % {words} AS word, groupBitOr(bitOr(bitOr(
        bitShiftLeft(one, bitShiftRight(hash, 58)), bitShiftLeft(one, bitShiftRight(hash, 52) % 64)
    ), bitShiftLeft(one, bitShiftRight(hash, 46) % 64)))
    FROM {table} GROUP BY word
"""


class KnownNames:
    """A Bloom filter: it may take a new name for a known one, and never the reverse.

    One thread loads it, and another adds to it and asks it.
    """

    def __init__(self, table: str, column: str) -> None:
        self._table, self._column = table, column
        self._loaded: array[int] | None = None
        self._added = array("Q", [0]) * _WORDS

    def __contains__(self, name: str) -> bool:
        if (loaded := self._loaded) is None:
            return True
        word, bits = _place(name)
        return (loaded[word] | self._added[word]) & bits == bits

    def add(self, name: str) -> None:
        word, bits = _place(name)
        self._added[word] |= bits

    def doubt(self) -> None:
        """Until it is next loaded, any name may be known."""
        self._loaded = None

    def load(self, reader: Reader) -> None:
        """Until this has succeeded, any name may be known. Raises Unavailable."""
        self._loaded, words = None, array("Q", [0]) * _WORDS
        query = _FILLED.format(table=self._table, column=self._column, words=_WORDS)
        for word, bits in reader.query(query, {}):
            words[word] = bits
        self._loaded = words


def _place(name: str) -> tuple[int, int]:
    hashed = digest(name)
    return hashed % _WORDS, 1 << (hashed >> 58) | 1 << (hashed >> 52 & 63) | 1 << (hashed >> 46 & 63)
