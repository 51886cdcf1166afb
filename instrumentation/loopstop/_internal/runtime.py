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
from loopstop._internal.attendance import Attendance
from loopstop._internal.belonging import current_scope, latest_conversation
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
from loopstop._internal.work import Conversation, Scope, new_id
from loopstop_detection import stamps
from loopstop_detection.matches import Subject, signet
from loopstop_detection.orders import Order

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
        self.signet = signet(resource.attributes)
        subject = Subject(
            agent_path=(settings.service,), service=settings.service, resource=resource.attributes
        )
        self.link: Link | None = None
        self._attendance: Attendance | None = None
        sinks: list[Callable[[Outgoing], None]] = []
        if settings.record:
            sinks.append(partial(recording.append, settings.record))
        if settings.urls:
            try:
                link = Link(settings, process, subject, self.conversations.holds)
                self._attendance, self.link = Attendance(link, self.lock), link
                sinks.append(link.send)
            except RuntimeError as error:
                # Early Python 3.12 starts no thread once the main one has ended.
                warn_once("server", f"Loopstop cannot use its server: {error}.")
        self.shared_windows = SharedWindows(self.link, process)
        signing.use_key(settings.privacy.key)
        export = Export(settings.privacy, sinks)
        self.journal = Journal(self.lock, resource, export.send, enforce=not settings.observe)
        self.gate = Gate(settings, subject, self.lock, self.journal, self.link, owns_process)
        self.journal.on_kill, self.journal.spares = self.gate.reconsider, self.gate.spares
        self.journal.pause = self.gate.pause
        if self.link and self._attendance:
            self.gate.on_refusal = self._attendance.note_refusal
            self.link.on_change, self.link.feed.on_policy = self._orders_changed, self._hear_policy
            self.link.feed.start(parent.link.feed if parent and parent.link else None)

    def attend(self, work: Scope | Conversation) -> None:
        """Have the server told of this work for as long as it goes on."""
        if self._attendance:
            self._attendance.note(work)

    async def await_orders(self) -> None:
        """Wait for the standing orders, and wait out a pause on the work that is going on here."""
        await self.gate.await_orders_async()
        scope, latest = current_scope.get(), latest_conversation.get()
        if scope and scope.is_at_work() and scope.conversations:
            await self.gate.await_approval(scope.conversations[-1])
        # With no block, the last conversation here may be a finished job's.
        elif scope is None and latest and latest.is_running_tools():
            await self.gate.await_approval(latest)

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
        deadline = time.monotonic() + FLUSH_SECONDS
        if self.link and self._attendance:
            self._attendance.close(deadline - FLUSH_SECONDS * 0.75)
            self.link.close(deadline)

    def _orders_changed(self, orders: list[Order]) -> None:
        assert self._attendance
        # Before any work is cut off, so that it is on the list.
        if orders:
            self._attendance.confirm(orders)
        self.gate.reconsider()
        self._attendance.greet()
