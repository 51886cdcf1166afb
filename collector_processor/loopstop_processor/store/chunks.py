"""Cutting a large span into chunks, so that the history which every model span resends is stored once.

Cuts depend on the bytes around them and not on their position, so the same messages give the same chunks
wherever they stand. Working on the serialized span serves every dialect, and gives each byte back.
"""

import re
from collections.abc import Iterator
from hashlib import blake2b
from zlib import crc32

ID_BYTES = 16
LARGEST_WHOLE_SPAN = 4096

_TYPICAL_CHUNK = 512
_LARGEST_CHUNK = 8192
# A newline also opens each protobuf attribute, a brace closes a message, a backslash starts an escape.
_PIECE = re.compile(rb"[^\n}\\]*[\n}\\]*")


def split(body: bytes) -> Iterator[bytes]:
    start = end = 0
    for piece in _PIECE.findall(body):
        end += len(piece)
        if crc32(piece) % _TYPICAL_CHUNK < len(piece) or end - start >= _LARGEST_CHUNK:
            yield body[start:end]
            start = end
    if start < end:
        yield body[start:]


def chunk_id(chunk: bytes) -> bytes:
    # Trace text is hostile, and a forged collision would swap one message for another.
    return blake2b(chunk, digest_size=ID_BYTES).digest()


def ids_in(chunk_ids: bytes) -> list[bytes]:
    return [chunk_ids[start : start + ID_BYTES] for start in range(0, len(chunk_ids), ID_BYTES)]
