"""Cutting a large span into chunks, so that the history which every model span resends is stored once.

Cuts depend on the bytes around them and not on their position, so the same messages give the same chunks
wherever they stand. Working on the serialized span serves every dialect, and gives each byte back.

The list of a span's chunks grows with the history too, so it is cut in the same way, into chunks that are
lists. What is left for the span's own row grows only with the logarithm.
"""

import re
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from itertools import pairwise
from zlib import crc32

ID_BYTES = 16
LARGEST_WHOLE_SPAN = 4096

_TYPICAL_CHUNK = 512
_LARGEST_CHUNK = 8192
_TYPICAL_LIST = 16
# A newline also opens each protobuf attribute, a brace closes a message, a backslash starts an escape.
_PIECE = re.compile(rb"[^\n}\\]*[\n}\\]*")


def cut(body: bytes) -> tuple[bytes, dict[bytes, bytes]]:
    """The ids that stand for this body, end to end, and every chunk that they lead to."""
    pieces = list(split(body))
    ids = [chunk_id(piece) for piece in pieces]
    contents = dict(zip(ids, pieces, strict=True))
    return _folded(ids, contents), contents


def join(chunk_ids: bytes, contents: Mapping[bytes, bytes], joined: dict[bytes, bytes]) -> bytes:
    """The body again. `joined` carries work over to the next call. Raises KeyError for a missing chunk."""
    ids = ids_in(chunk_ids)
    for name in ids:
        if name not in joined:
            content = contents[name]
            joined[name] = join(content, contents, joined) if listed_in(name, content) else content
    return b"".join([joined[name] for name in ids])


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


def listed_in(name: bytes, content: bytes) -> list[bytes]:
    """The ids that this chunk holds, if it is a list."""
    return ids_in(content) if len(content) % ID_BYTES == 0 and _list_id(content) == name else []


def _list_id(listed: bytes) -> bytes:
    """Hashed apart from other chunks, which is what tells a list from text that looks like one."""
    return blake2b(listed, digest_size=ID_BYTES, person=b"list").digest()


def _folded(ids: list[bytes], contents: dict[bytes, bytes]) -> bytes:
    """The first and the last run stay as they are, since those differ from each span to the next."""
    # Equal ids in a row give one cut at most, so each level is at most half as long as the last.
    ends = [
        end
        for end in range(2, len(ids) + 1)
        if ids[end - 1][0] % _TYPICAL_LIST == 0 and ids[end - 2][0] % _TYPICAL_LIST
    ]
    if len(ends) < 2:
        return b"".join(ids)
    lists = [b"".join(ids[start:end]) for start, end in pairwise(ends)]
    names = [_list_id(listed) for listed in lists]
    contents.update(zip(names, lists, strict=True))
    return b"".join([*ids[: ends[0]], _folded(names, contents), *ids[ends[-1] :]])
