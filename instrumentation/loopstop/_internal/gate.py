"""The one place that decides whether an agent may go on."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NoReturn

from loopstop._internal.belonging import current_scope
from loopstop._internal.errors import AgentKilled, Unwind, kill_for, logger, shielded
from loopstop._internal.holds import Held, Holds, is_on_a_loop, would_block_a_loop
from loopstop._internal.journal import Journal
from loopstop._internal.link import Link
from loopstop._internal.settings import Settings
from loopstop._internal.work import Conversation, LocalSession
from loopstop_detection import stamps
from loopstop_detection.findings import Finding, Stop
from loopstop_detection.matches import Subject
from loopstop_detection.orders import Order
from loopstop_detection.recent import Recent
from loopstop_detection.text import printable

# More than a retry decorator uses, so that only a loop with no end of its own meets an Unwind.
REFUSALS_BEFORE_UNWIND = 10
_STOPS_A_SECOND = 20

OnKill = Callable[[AgentKilled], None]
# What becomes of paused work on an event loop, where waiting would hold up the host.
OnLoop = Literal["pass", "defer", "refuse"]


class Gate:
    def __init__(
        self,
        settings: Settings,
        process: Subject,
        lock: threading.RLock,
        journal: Journal,
        link: Link | None,
        owns_process: bool,
    ) -> None:
        self._settings = settings
        self._lock = lock
        self._journal = journal
        self._link = link
        self._process = process
        self._holds = Holds(link, self._obeys) if link else None
        self._owns_process = owns_process
        self._refused: Recent[tuple[int, str], int] = Recent(16)
        self._watches: dict[OnKill, Conversation | None] = {}
        self.on_refusal: Callable[[Order, LocalSession], None] = lambda *_: None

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

    def admit(self, conversation: Conversation | None, on_loop: OnLoop = "pass") -> None:
        """Like `check`, for a call that is about to start. It also waits out a pause, and minds breakers."""
        self.check(conversation)
        if self._holds:
            self._mind_pause(self._holds, conversation, on_loop)
            self._mind_breaker(self._holds, conversation, on_loop)
        if conversation:
            with self._lock:
                conversation.is_refused, conversation.admitted_run = False, conversation.run
                conversation.session.admitted[conversation.agent_path[-1]] = None

    async def await_leave(self, conversation: Conversation | None) -> None:
        """Do the waiting that `admit` would, so that it finds none left."""
        await self.await_approval(conversation)
        subject = self._subject(conversation)
        if self._holds and _is_new(conversation) and self._holds.has_to_ask(subject) and is_on_a_loop():
            await asyncio.get_running_loop().run_in_executor(None, self._holds.ask, subject)

    async def await_approval(self, conversation: Conversation | None) -> None:
        if self._holds and self._holds.pause(subject := self._subject(conversation)):
            await self._holds.wait_async(subject)
            _resume(conversation)

    def pause(self, conversation: Conversation, finding: Finding) -> bool:
        """Returns False if there is no server for anyone to approve it on."""
        if self._link and self._link.feed.ever_connected:
            self._link.feed.pause(conversation.session.id, finding)
            return True
        return False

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
        return bool(self._link and self._link.feed.spares(self._subject(conversation)))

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
        if self._holds:
            self._holds.wake()

    def _mind_breaker(self, holds: Holds, conversation: Conversation | None, on_loop: OnLoop) -> None:
        if not _is_new(conversation):
            return
        subject = self._subject(conversation)
        if on_loop == "defer" and is_on_a_loop() and holds.has_to_ask(subject):
            raise Held
        holds.ask(subject)
        if order := holds.breaker(subject):
            self.refuse(conversation, AgentKilled(order.reason, session_id=subject.session, order=order))

    def _mind_pause(self, holds: Holds, conversation: Conversation | None, on_loop: OnLoop) -> None:
        subject = self._subject(conversation)
        if (order := holds.pause(subject)) is None:
            return
        if on_loop == "defer" and is_on_a_loop():
            raise Held
        if on_loop != "defer" and not would_block_a_loop():
            holds.wait(subject)
            _resume(conversation)
            self.check(conversation)
        elif on_loop != "pass":
            reason = f"it is paused, and this call cannot wait without blocking an event loop: {order.reason}"
            self.refuse(conversation, AgentKilled(printable(reason), session_id=subject.session, order=order))

    def _subject(self, conversation: Conversation | None) -> Subject:
        process = self._link.subject() if self._link else self._process
        return conversation.subject(process) if conversation else process

    def _obeys(self, order: Order, subject: Subject) -> bool:
        # Observing is about loops. A person's order holds whatever the mode.
        return order.detector is None or not self._settings.observes(subject.agent)

    def _alert(self, on_kill: OnKill) -> None:
        with shielded("cutting off a call"):
            killed = self._verdict(self._watches[on_kill]) if on_kill in self._watches else None
            # An outage refuses new work, but lets what has begun end.
            if killed and (killed.finding or killed.order):
                del self._watches[on_kill]
                on_kill(killed)

    def _tell(self, conversation: Conversation | None, killed: AgentKilled) -> None:
        with self._lock:
            if conversation is None and self._link and killed.order and not self._is_flood(killed):
                self._link.acknowledge(killed.order, "stopped")
            news = conversation and self._record(conversation, killed)
        if news:
            logger.warning("%s", killed)

    def _verdict(self, conversation: Conversation | None) -> AgentKilled | None:
        finding = conversation.session.kill_on(conversation.run) if conversation else None
        # This is asked at each event of a stream.
        if not (finding or self._settings.fail_closed or (self._link and self._link.feed.has_orders())):
            return None
        subject = self._subject(conversation)
        if conversation and finding and not self.spares(conversation):
            return kill_for(finding)(finding.message, session_id=subject.session, finding=finding)
        for order in self._link.feed.reaching(subject) if self._link else ():
            if self._obeys(order, subject):
                return kill_for(order)(_reason_for(order), session_id=subject.session, order=order)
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
            conversation.is_refused = True
            session.admitted.pop(conversation.agent_path[-1], None)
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
        if killed.order:
            self.on_refusal(killed.order, session)
        return True

    def _is_flood(self, killed: AgentKilled) -> bool:
        """A host that starts work anew as fast as it is refused gets only so many stops on record."""
        second = (int(time.monotonic()), killed.reason)
        self._refused[second] = self._refused.get(second, 0) + 1
        return self._refused[second] > _STOPS_A_SECOND


def _is_new(conversation: Conversation | None) -> bool:
    if conversation is None or conversation.admitted_run == conversation.run:
        return False
    return conversation.agent_path[-1] not in conversation.session.admitted


def _resume(conversation: Conversation | None) -> None:
    """A wait for a person is not the kind of pause after which a prompt starts a new run."""
    if conversation:
        conversation.session.active_ns = conversation.session.resumed_ns = time.time_ns()


def _reason_for(order: Order) -> str:
    by = "" if order.detector else f" (ordered by {order.author})"
    unapproved = ", and its pause was not approved in time" if order.effect == "pause" else ""
    return printable(f"{order.reason}{by}{unapproved}")
