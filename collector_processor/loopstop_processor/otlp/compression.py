"""Inflating with a limit, so that a small body cannot fill the memory."""

import importlib
import sys
import zlib
from functools import partial
from typing import Any

from loopstop_processor.errors import BadTrace, TooLarge

GZIP_MARK, ZSTD_MARK = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_SLICE = 1 << 16


def inflate(data: bytes, limit: int) -> bytes:
    """Undo gzip, in one member or several, or deflate."""
    inflated, is_whole = inflate_some(data, limit)
    if not is_whole:
        raise BadTrace("its compressed data is cut short")
    return inflated


def inflate_some(data: bytes, limit: int, zstd: bool = False) -> tuple[bytes, bool]:
    """As much as the data holds, and whether it came to its proper end."""
    new_inflater, damage = _zstd() if zstd else (partial(zlib.decompressobj, _GZIP_OR_ZLIB), zlib.error)
    inflated = bytearray()
    inflater = None
    # In slices, or each of many small members would copy all the data that follows it.
    for start in range(0, len(data), _SLICE):
        rest = data[start : start + _SLICE]
        while rest:
            if inflater is None or inflater.eof:
                inflater = new_inflater()
            try:
                inflated += inflater.decompress(rest, limit + 1 - len(inflated))
            except damage as error:
                raise BadTrace(f"its compression is damaged ({error})") from None
            if len(inflated) > limit:
                raise TooLarge(f"it inflates to more than the limit of {limit >> 20} MiB")
            rest = inflater.unused_data
    return bytes(inflated), inflater is None or inflater.eof


def _zstd() -> tuple[Any, type[Exception]]:
    try:
        module = importlib.import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
    except ImportError:
        raise BadTrace("it is compressed with zstd, which needs `pip install backports.zstd`") from None
    return module.ZstdDecompressor, module.ZstdError
