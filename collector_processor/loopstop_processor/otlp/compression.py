"""Inflating with a limit, so that a small body cannot fill the memory."""

import zlib

from loopstop_processor.errors import BadTrace, TooLarge

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_SLICE = 1 << 16


def inflate(data: bytes, limit: int) -> bytes:
    """Undo gzip, in one member or several, or deflate."""
    inflated = bytearray()
    inflater = None
    # In slices, or each of many small members would copy all the data that follows it.
    for start in range(0, len(data), _SLICE):
        rest = data[start : start + _SLICE]
        while rest:
            if inflater is None or inflater.eof:
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                inflated += inflater.decompress(rest, limit + 1 - len(inflated))
            except zlib.error as error:
                raise BadTrace(f"its compression is damaged ({error})") from None
            if len(inflated) > limit:
                raise TooLarge(f"it inflates to more than the limit of {limit >> 20} MiB")
            rest = inflater.unused_data
    if inflater and not inflater.eof:
        raise BadTrace("its compressed data is cut short")
    return bytes(inflated)
