"""Keeping the many small objects of a session that is not in use as one compressed string of bytes."""

import io
import pickle
import zlib
from collections.abc import Sequence
from typing import Any, cast

from loopstop_detection.rules import Section

# Objects, each with the names of some of its attributes.
Parts = Sequence[tuple[object, Sequence[str]]]


class Packed:
    """Takes these attributes away from their objects. The bytes never leave the process."""

    __slots__ = ("_bytes", "_shared")

    def __init__(self, parts: Parts) -> None:
        """Raises RecursionError, and takes nothing, if something in them is nested too deeply."""
        file = io.BytesIO()
        packer = _Packer(file)
        packer.dump([[getattr(owner, name) for name in names] for owner, names in parts])
        self._bytes, self._shared = zlib.compress(file.getvalue(), 1), tuple(packer.shared)
        for owner, names in parts:
            for name in names:
                delattr(owner, name)

    def give_back(self, parts: Parts) -> None:
        every = _Unpacker(zlib.decompress(self._bytes), self._shared).load()
        for (owner, names), values in zip(parts, every, strict=True):
            for name, value in zip(names, values, strict=True):
                setattr(owner, name, value)


class _Shared:
    """Stands for a part of the policy, which all sessions share and none should copy."""


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.shared: list[Section] = []

    def reducer_override(self, value: object) -> Any:
        # Pydantic makes `isinstance` slow.
        if Section not in type(value).__mro__:
            return NotImplemented
        self.shared.append(cast(Section, value))
        return _Shared, (len(self.shared) - 1,)


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, shared: Sequence[Section]) -> None:
        super().__init__(io.BytesIO(packed))
        self._shared = shared

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._shared.__getitem__ if found is _Shared else found
