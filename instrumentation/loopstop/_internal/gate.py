"""The one place that decides whether an agent may go on."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from loopstop._internal.belonging import current_scope
from loopstop._internal.errors import AgentKilled, Unwind, kill_for, logger, shielded
from loopstop._internal.journal import Journal
from loopstop._internal.link import Link
from loopstop._internal.settings import Settings
from loopstop._internal.work import Conversation
from loopstop_detection import stamps
from loopstop_detection.findings import Stop
from loopstop_detection.matches import Subject
from loopstop_detection.recent import Recent
from loopstop_detection.text import printable

# More than a retry decorator uses, so that only a loop with no end of its own meets an Unwind.
REFUSALS_BEFORE_UNWIND = 10
_STOPS_A_SECOND = 20

OnKill = Callable[[AgentKilled], None]


class Gate:
    def __init__(
        self,
        settings: Settings,
        lock: threading.RLock,
        journal: Journal,
        link: Link | None,
        owns_process: bool,
    ) -> None:
        self._settings = settings
        self._lock = lock
        self._journal = journal
        self._link = link
        self._owns_process = owns_process
        self._refused: Recent[tuple[int, str], int] = Recent(16)
        self._watches: dict[OnKill, Conversation | None] = {}

    def await_orders(self) -> None:
        if self._link and (seconds := self._link.seconds_to_wait()):
            self._link.feed.tried.wait(seconds)

    async def await_orders_async(self) -> None:
        """The same wait, without holding up the host's event loop."""
        if self._link and self._link.seconds_to_wait():
            try:
                loop = asyncio.get_running_loop()
            except RuntimeError:
                return  # Under trio, the wait falls to `await_orders`.
            await loop.run_in_executor(None, self.await_orders)

    def check(self, conversation: Conversation | None) -> None:
        """Raise if this work is to stop. With no conversation, only orders on the whole process apply."""
        with self._lock:
            killed = self._verdict(conversation)
        if killed:
            self.refuse(conversation, killed)

    def refuse(self, conversation: Conversation | None, killed: AgentKilled) -> NoReturn:
        self._tell(conversation, killed)
        scope = current_scope.get()
        block = scope.block if scope and scope.block and scope.block.open else None
        if block and block.owner is not None:
            block.refusal = block.refusal or killed
            if block.unwinds:
                raise Unwind(killed) from None
        owns_thread = self._owns_process and threading.current_thread() is threading.main_thread()
        if conversation and conversation.refusals > REFUSALS_BEFORE_UNWIND and (block or owns_thread):
            raise Unwind(killed) from None
        raise killed from None

    def spares(self, conversation: Conversation) -> bool:
        """Whether an operator has exempted this work from what detectors and budgets find."""
        return bool(self._link and self._link.feed.spares(conversation.subject(self._settings.service)))

    def refusal(self, conversation: Conversation | None) -> AgentKilled | None:
        """Like `check`, for a caller that raises the kill itself."""
        with self._lock:
            killed = self._verdict(conversation)
        if killed:
            self._tell(conversation, killed)
        return killed

    @contextmanager
    def watching(self, conversation: Conversation | None, on_kill: OnKill) -> Iterator[None]:
        """If this work is killed before the block ends, `on_kill` is called once, from any thread."""
        with self._lock:
            self._watches[on_kill] = conversation
            self._alert(on_kill)
        try:
            yield
        finally:
            with self._lock:
                self._watches.pop(on_kill, None)

    def reconsider(self) -> None:
        """A finding or an order has come, which may reach work that is waiting."""
        with self._lock:
            for on_kill in list(self._watches):
                self._alert(on_kill)

    def _alert(self, on_kill: OnKill) -> None:
        with shielded("cutting off a call"):
            killed = self._verdict(self._watches[on_kill]) if on_kill in self._watches else None
            # An outage refuses new work, but lets what has begun end.
            if killed and (killed.finding or killed.order):
                del self._watches[on_kill]
                on_kill(killed)

    def _tell(self, conversation: Conversation | None, killed: AgentKilled) -> None:
        with self._lock:
            if conversation is None and not self._is_flood(killed):
                self._acknowledge(killed)
            news = conversation and self._record(conversation, killed)
        if news:
            logger.warning("%s", killed)

    def _verdict(self, conversation: Conversation | None) -> AgentKilled | None:
        service = self._settings.service
        subject = (
            conversation.subject(service) if conversation else Subject(agent_path=(service,), service=service)
        )
        finding = conversation.session.kill_on(conversation.run) if conversation else None
        if conversation and finding and not self.spares(conversation):
            return kill_for(finding)(finding.message, session_id=subject.session, finding=finding)
        for order in self._link.feed.reaching(subject) if self._link else ():
            # Observing is about loops. A person's order holds whatever the mode.
            if order.detector is None or not self._settings.observes(subject.agent_path[-1]):
                by = "" if order.detector else f" (ordered by {order.author})"
                return kill_for(order)(printable(order.reason + by), session_id=subject.session, order=order)
        if self._settings.fail_closed and not (self._link and self._link.feed.connected):
            return AgentKilled("its server is away, and it is set to fail closed", session_id=subject.session)
        return None

    def _record(self, conversation: Conversation, killed: AgentKilled) -> bool:
        """Put a refusal on record. Returns whether it is the first for its run and cause."""
        session = conversation.session
        # An outage is no reason to unwind a host that handles the refusal and waits.
        if killed.finding or killed.order:
            conversation.stops += not conversation.refusals
            conversation.refusals += 1
        session.last_refusal, session.active_ns = killed.reason, time.time_ns()
        if conversation.prompt and (killed.finding or (killed.order and killed.order.finding)):
            session.refused_runs[conversation.prompt] = conversation.run
        stop = Stop(
            reason=killed.reason,
            run=conversation.run,
            finding=killed.finding.id if killed.finding else None,
            order=killed.order.id if killed.order else None,
        ).model_dump_json()
        if stop in session.told or (not session.sequence and self._is_flood(killed)):
            return False
        session.told[stop] = None
        self._journal.note(conversation, "loopstop.stop", {stamps.STOP: stop})
        self._acknowledge(killed)
        return True

    def _is_flood(self, killed: AgentKilled) -> bool:
        """A host that starts work anew as fast as it is refused gets only so many stops on record."""
        second = (int(time.monotonic()), killed.reason)
        self._refused[second] = self._refused.get(second, 0) + 1
        return self._refused[second] > _STOPS_A_SECOND

    def _acknowledge(self, killed: AgentKilled) -> None:
        if self._link and killed.order:
            self._link.acknowledge(killed.order, "stopped", killed.session_id)
