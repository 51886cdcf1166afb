"""Values as they travel between nodes."""

import zlib
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")

# The limit of a NATS message counts its headers too.
HEADROOM_BYTES = 1024


def pack(shape: type[T], value: T) -> bytes:
    return zlib.compress(_adapter(shape).dump_json(value), 1)


def unpack(shape: type[T], packed: bytes) -> T:
    """Raises ValueError."""
    try:
        value: T = _adapter(shape).validate_json(zlib.decompress(packed))
    except zlib.error as error:
        raise ValueError(str(error)) from None
    return value


_adapter: Any = cache(TypeAdapter)
