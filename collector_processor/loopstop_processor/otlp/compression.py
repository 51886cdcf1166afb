"""Inflating with a limit, so that a small body cannot fill the memory."""

import importlib
import io
import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from loopstop_processor.errors import BadTrace, TooLarge

GZIP_MARK, ZSTD_MARK = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_SLICE = 1 << 16
_PIECE = 1 << 20
_ON_TRUST = 64 << 20


def inflate(data: bytes, limit: int) -> bytes:
    """Undo gzip, in one member or several, or deflate."""
    inflated, is_whole = inflate_some(data, limit)
    if not is_whole:
        raise BadTrace("its compressed data is cut short")
    return inflated


def inflate_some(data: bytes, limit: int, zstd: bool = False) -> tuple[bytes, bool]:
    """As much as the data holds, and whether it came to its proper end."""
    inflated = io.BytesIO()
    try:
        is_whole = _inflate(data, min(limit, _ON_TRUST), zstd, inflated.write)
    except TooLarge:
        if limit <= _ON_TRUST:
            raise
        # It is measured first, so that refusing it takes no memory.
        inflated = io.BytesIO()
        _inflate(data, limit, zstd, len)
        is_whole = _inflate(data, limit, zstd, inflated.write)
    return inflated.getvalue(), is_whole


def _inflate(data: bytes, limit: int, zstd: bool, keep: Callable[[bytes], object]) -> bool:
    new_inflater, damage = _zstd() if zstd else (partial(zlib.decompressobj, _GZIP_OR_ZLIB), zlib.error)
    inflater, size = None, 0
    # In slices, or each of many small members would copy all the data that follows it.
    for start in range(0, len(data), _SLICE):
        rest, has_more = data[start : start + _SLICE], False
        while rest or has_more:
            if inflater is None or inflater.eof:
                inflater = new_inflater()
            try:
                piece = inflater.decompress(rest, _PIECE)
            except damage as error:
                raise BadTrace(f"its compression is damaged ({error})") from None
            if (size := size + len(piece)) > limit:
                raise TooLarge(f"it inflates to more than the limit of {limit >> 20:,} MiB")
            keep(piece)
            has_more = len(piece) == _PIECE and not inflater.eof
            # Of input that it has not got to, zlib hands back the rest and zstd keeps it.
            rest = inflater.unused_data if inflater.eof else getattr(inflater, "unconsumed_tail", b"")
    return inflater is None or inflater.eof


def _zstd() -> tuple[Any, type[Exception]]:
    try:
        module = importlib.import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
    except ImportError:
        raise BadTrace("it is compressed with zstd, which needs `pip install backports.zstd`") from None
    return module.ZstdDecompressor, module.ZstdError
