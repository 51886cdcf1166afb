"""Looking at a data folder from outside."""

import json
import re
import struct
import subprocess
from contextlib import suppress

import lz4.block
from clickhouse_connect.driver.compression import _zstd as zstd

from tests.processes import python

_ZSTD_FRAME = re.compile(rb"\x28\xb5\x2f\xfd")
# A block of ClickHouse's: a checksum, a method, its size without the checksum, and its size when inflated.
_BLOCK = struct.Struct("<16xBII")
_LZ4 = 0x82


def files(folder):
    contents = {}
    for path in folder.rglob("*"):
        # A running engine removes files as it goes.
        with suppress(FileNotFoundError, IsADirectoryError):
            contents[str(path.relative_to(folder))] = path.read_bytes()
    return contents


def holding(folder, text):
    """The files that have this text, plain or compressed."""
    return sorted(name for name, raw in files(folder).items() if text.encode() in raw + _inflated(raw))


def rows(data, *queries):
    """The answers of a stopped server's embedded engine."""
    program = """
        import json, sys, pathlib
        from loopstop_processor.store.database import Database
        with Database(pathlib.Path(sys.argv[1])).create() as client:
            print(json.dumps([client.query(query).result_rows for query in sys.argv[2:]], default=repr))
    """
    return json.loads(subprocess.check_output([*python(program), data / "clickhouse", *queries]))


def _inflated(raw):
    pieces, start = [], 0
    for frame in _ZSTD_FRAME.finditer(raw):
        with suppress(zstd.ZstdError):
            pieces.append(zstd.ZstdDecompressor().decompress(raw[frame.start() :]))
    while start + _BLOCK.size <= len(raw):
        method, size, whole = _BLOCK.unpack_from(raw, start)
        end = start + 16 + size
        if method == _LZ4 and end <= len(raw):
            with suppress(lz4.block.LZ4BlockError, ValueError, OverflowError):
                pieces.append(lz4.block.decompress(raw[start + _BLOCK.size : end], whole))
        start = end
    return b"".join(pieces)
