"""The one way by which orders, the policy and the audit log change.

A change is a value. Applying the same changes in the same order gives the same file, which is what lets the
nodes of a cluster each keep a copy.
"""

import sqlite3
from collections.abc import Callable
from typing import Any, TypeVar

from loopstop_processor import audit
from loopstop_processor.control_file import ControlFile

C = TypeVar("C")

# What is to follow once a change is on disk. The file is still held, so changes are told in their order.
Sequel = Callable[[], None] | None


class Journal:
    """Safe to share between threads."""

    def __init__(self, file: ControlFile) -> None:
        self.file = file
        self._handlers: dict[type, Callable[[sqlite3.Connection, Any], Sequel]] = {}
        self.handle(audit.Note, lambda db, note: audit.write(db, **vars(note)))

    def handle(self, kind: type[C], handler: Callable[[sqlite3.Connection, C], Sequel]) -> None:
        """The handler runs in a transaction. It goes by the change and the file, and by no clock."""
        self._handlers[kind] = handler

    def commit(self, change: object, patient: bool = False) -> None:
        """Returns when it is applied. Raises Unavailable, and later if `patient`: nobody would try again."""
        with self.file.held() as db:
            with db:
                sequel = self._handlers[type(change)](db, change)
            if sequel:
                sequel()

    def is_own(self) -> bool:
        """For a change's handler and listeners: whether it was made here, and not at another node."""
        return True

    def is_cut_off(self) -> bool:
        """Whether other nodes' changes have failed to reach this one for longer than an election takes."""
        return False

    def catch_up(self) -> None:
        """Apply what other nodes have committed, if they can be reached."""
