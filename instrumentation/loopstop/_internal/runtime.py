"""The parts of the library, wired together for one process."""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from opentelemetry.sdk.resources import Resource

from loopstop._internal import recording, signing, tracing
from loopstop._internal.belonging import current_scope
from loopstop._internal.conversations import Conversations
from loopstop._internal.errors import shielded, warn_once
from loopstop._internal.gate import Gate
from loopstop._internal.guards.shared_windows import SharedWindows
from loopstop._internal.guards.windows import Windows
from loopstop._internal.journal import Journal
from loopstop._internal.link import Link
from loopstop._internal.privacy.export import Export, Outgoing
from loopstop._internal.runs import Runs
from loopstop._internal.settings import Settings
from loopstop._internal.work import Conversation, new_id
from loopstop_detection import stamps

FLUSH_SECONDS = 2.0
_LOCK_PATIENCE_SECONDS = 0.25


class Runtime:
    def __init__(self, settings: Settings, owns_process: bool, parent: "Runtime | None" = None) -> None:
        """`parent` is the runtime before a fork. Its kills and orders hold in the child too."""
        self.settings = settings
        self.lock = threading.RLock()
        self.conversations: Conversations = (
            parent.conversations if parent else Conversations(settings.policy, settings.service)
        )
        # A fork may have come halfway through a change.
        self.conversations.follow(settings.policy)
        self.windows = Windows()
        self.runs: Runs = parent.runs if parent else Runs()
        self._put_off: deque[Callable[[], None]] = deque()
        process = f"{socket.gethostname()}:{os.getpid()}:{new_id()[:4]}"
        # The resource outlasts the server's policy, whose mode the server knows anyway.
        observes = settings.observes() if settings.own_policy else settings.observe
        about = {
            "service.name": settings.service,
            "service.instance.id": process,
            stamps.MODE: "observe" if observes else "enforce",
        }
        try:
            resource = Resource.create(about)
        except RuntimeError:
            # It uses a thread pool, and there are none once the main thread has ended.
            resource = Resource(about)
        self.link: Link | None = None
        sinks: list[Callable[[Outgoing], None]] = []
        if settings.record:
            sinks.append(partial(recording.append, settings.record))
        if settings.url:
            try:
                self.link = Link(
                    settings,
                    process,
                    self.conversations.holds,
                    parent.link if parent else None,
                    self._hear_policy,
                )
                sinks.append(self.link.send)
            except RuntimeError as error:
                # Early Python 3.12 starts no thread once the main one has ended.
                warn_once("server", f"Loopstop cannot use its server: {error}.")
        self.shared_windows = SharedWindows(settings, self.link, process)
        signing.use_key(settings.privacy.key)
        export = Export(settings.privacy, sinks)
        self.journal = Journal(self.lock, resource, export.send, enforce=not settings.observe)
        self.gate = Gate(settings, self.lock, self.journal, self.link, owns_process)
        self.journal.on_kill, self.journal.spares = self.gate.reconsider, self.gate.spares
        if self.link:
            self.link.on_order = self.gate.reconsider

    def working_for(self) -> Conversation | None:
        """The conversation that a gate here goes by, once the standing orders are in."""
        self.gate.await_orders()
        with self.lock:
            return self.conversations.here() if current_scope.get() else None

    def when_free(self, work: Callable[[], None]) -> None:
        """Do this under the lock, now or at the next request.

        The garbage collector may call this on a thread that holds what the lock's holder is waiting for.
        """
        self._put_off.append(work)
        if self.lock.acquire(timeout=_LOCK_PATIENCE_SECONDS):
            try:
                self.catch_up()
            finally:
                self.lock.release()

    def catch_up(self) -> None:
        while self._put_off:
            self._put_off.popleft()()

    def _hear_policy(self, event: object) -> None:
        if self.settings.own_policy is None:
            with shielded("taking up the server's policy"), self.lock:
                self.settings.followed.hear(event)
                self.conversations.follow(self.settings.policy)

    def leave_parent(self) -> None:
        """The first thing to happen in a forked child, where no other thread runs."""
        tracing.forget_parent()
        self.conversations.restart_streams()

    def close(self) -> None:
        """Send what is left, for a short while at most."""
        self.when_free(lambda: None)
        if self.link:
            self.link.close(time.monotonic() + FLUSH_SECONDS)
