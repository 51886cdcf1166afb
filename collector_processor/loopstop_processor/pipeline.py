"""The way of a span through the server: decode, detect, order a stop if need be, store, answer."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass

from loopstop_detection.dialects import read_step
from loopstop_detection.findings import Action
from loopstop_detection.policy import Policy
from loopstop_detection.recent import Recent
from loopstop_detection.step import CALLS, Step
from loopstop_detection.text import printable
from loopstop_processor import spend_limits
from loopstop_processor.counting import Counting
from loopstop_processor.errors import BadTrace, Unavailable
from loopstop_processor.live import Found, LiveSessions
from loopstop_processor.order_book import OrderBook
from loopstop_processor.otlp.batch import Batch, Received
from loopstop_processor.otlp.compression import inflate
from loopstop_processor.recall import Recall
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.roster import Roster
from loopstop_processor.store.rows import Rows, now_ms
from loopstop_processor.store.writer import Done, Writer

logger = logging.getLogger("loopstop.pipeline")

MAX_BODY_BYTES = 64 << 20
MAX_UNANSWERED_BYTES = 256 << 20
_TEND_SECONDS = 0.5
# Exports of a few spans cost less when they are taken in a run and judged together.
_GATHER_SECONDS = 0.01
_ENOUGH_TO_JUDGE = 256

# A name, what it means, and its value.
Gauge = tuple[str, str, float]


@dataclass(slots=True, frozen=True)
class Stored:
    """Every valid span of an export is in the store."""

    rejected: int
    first_fault: str


@dataclass(slots=True)
class _Export:
    body: bytes
    decode: Callable[[bytes], Batch]
    compressed: bool
    token: str
    answer: Future[Stored]
    size: int = 0


class Pipeline:
    """Runs on a thread of its own, so that the event loop stays free for orders."""

    _sessions_class = LiveSessions

    def __init__(
        self,
        policy: Policy,
        orders: OrderBook,
        writer: Writer,
        on_finding: Callable[[Found, bool], None] | None = None,
        recall: Recall | None = None,
        counting: Counting | None = None,
    ) -> None:
        """`on_finding` hears of each finding once, and whether it stops the agent. It must not wait."""
        self._on_finding = on_finding
        # Called on gaining the work of another node. It must not wait.
        self.on_take_over: Callable[[], None] = lambda: None
        self._counts: Counter[str] = Counter()
        self._orders = orders
        self._writer = writer
        counting = counting or Counting(orders, Roster())
        self.roster = counting.roster
        self.breakers = counting.breakers(lambda: self.policy)
        self._spending = counting.spending(lambda: self.policy)
        self._live = self._sessions_class(policy, counting.user_sessions(), self._spending, recall)
        self._live.on_call = self.breakers.note_call
        self.spend_rate, self.used = self._live.spend_rate, self._live.used
        self._tend_at = 0.0
        self._unjudged: list[tuple[Rows, Done]] = []
        self._unjudged_spans = 0
        self._gathered_at = 0.0
        self._known_findings: Recent[str, None] = Recent(100_000)
        self._live.on_record = lambda ids: self._known_findings.update(dict.fromkeys(ids))
        self._exports: queue.SimpleQueue[_Export | Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._unanswered_bytes = 0
        self._thread = threading.Thread(target=self._run, name="loopstop-pipeline", daemon=True)
        self._thread.start()

    def submit(
        self, body: bytes, decode: Callable[[bytes], Batch], compressed: bool = False, token: str = ""
    ) -> Future[Stored]:
        """The one door for spans. The answer comes when they are stored, or is BadTrace or Unavailable."""
        export = _Export(body, decode, compressed, token, Future())
        # A sender that hangs up does not take its spans back.
        export.answer.set_running_or_notify_cancel()
        try:
            self._weigh(export, len(body))
            self._exports.put(export)
        except Unavailable as refusal:
            self._answer(export, refusal)
        return export.answer

    @property
    def policy(self) -> Policy:
        """The one in force. It may change at any time, so read it at each use."""
        return self._live.policy

    def follow(self, policy: Policy) -> None:
        self._live.policy = policy

    def forget(self, names: set[str], not_before_ms: int = 0) -> int:
        """Drop sessions for a deletion. Returns a time after which no row relies on an earlier one.

        Every row from before that time is with the writer by then.
        """
        outcome: Future[int] = Future()

        def between_exports() -> None:
            try:
                self._live.forget(names)
                self.roster.forget(names)
                chunker = self._writer.chunker
                chunker.deleted_until_ms = until_ms = max(now_ms(), not_before_ms, chunker.deleted_until_ms)
                outcome.set_result(until_ms)
            except Exception as bug:
                outcome.set_exception(bug)

        self._exports.put(between_exports)
        return outcome.result()

    def locate(self, name: str) -> tuple[str, str]:
        return self._live.locate(name)

    def tension(self, session_id: str) -> float | None:
        return self._live.tension(session_id)

    def counts(self) -> Counter[str]:
        with self._lock:
            return (
                self._counts
                + self._live.counts
                + Counter(live_sessions=len(self._live), unanswered_bytes=self._unanswered_bytes)
            )

    def health(self) -> dict[str, bool]:
        """Whether each part that spans rely on is working."""
        return {"store": not self._writer.failing}

    def gauges(self) -> list[Gauge]:
        """Any that `counts` does not give."""
        return []

    def close(self) -> None:
        """Finish the submitted exports. Steps that still wait are judged if their session comes back."""
        self._exports.put(None)
        self._thread.join()
        self._orders.catch_up()
        try:
            self._spending.close()
        except Unavailable as error:
            logger.error("The latest spend could not be saved: %s", error)

    def _run(self) -> None:
        while True:
            self._tend()
            if self._unjudged and (self._exports.empty() or self._unjudged_spans >= _ENOUGH_TO_JUDGE):
                self._pass_on()
                self._let_gather()
            due = min(self._live.next_due() or self._tend_at, self._tend_at)
            try:
                export = self._exports.get(timeout=max(0, due - time.monotonic()))
            except queue.Empty:
                self._judge()
                continue
            if not isinstance(export, _Export):
                self._pass_on()
                if export is None:
                    self._live.close()
                    return
                export()
                continue
            try:
                self._take_in(export)
            except (BadTrace, Unavailable) as refusal:
                self._answer(export, refusal)
            except Exception as bug:
                logger.exception("An export could not be processed.")
                self._answer(export, bug)

    def _take_in(self, export: _Export) -> None:
        body = inflate(export.body, MAX_BODY_BYTES) if export.compressed else export.body
        self._weigh(export, len(body))
        self._accept(export, export.decode(body))

    def _accept(self, export: _Export, batch: Batch) -> None:
        rows, stored = Rows(), Stored(batch.rejected, batch.first_fault)
        # Stage by stage, which keeps each one's code in the processor's caches and saves a fifth.
        steps = [read_step(received.span) for received in right_of_way.giving_way(batch.spans)]
        self._observe(batch.spans, steps, export.token, rows)
        self._unjudged.append((rows, lambda failure: self._answer(export, failure or stored)))
        # An empty export counts too, or a stream of them would keep the others waiting.
        self._unjudged_spans += len(steps) or 1

    def _observe(self, spans: list[Received], steps: list[Step], token: str, rows: Rows) -> list[str]:
        """Returns each step's session."""
        self._count("spans", len(spans))
        sessions, now = [], time.monotonic()
        for step in right_of_way.giving_way(steps):
            step.token = token
            sessions.append(self._live.add(step, now, rows.received_ms))
        for session_id, received, step in right_of_way.giving_way(zip(sessions, spans, steps, strict=True)):
            if step.kind in CALLS:
                self.roster.note_call(session_id, step, received.span.resource)
            rows.add_span(session_id, received, step)
        for alias, session_id in self._live.take_aliases():
            rows.add_alias(alias, session_id)
        return sessions

    def _pass_on(self) -> None:
        group, self._unjudged, self._unjudged_spans = self._unjudged, [], 0
        if group:
            self._judge_and_store(*group)

    def _let_gather(self) -> None:
        if self._exports.empty():
            time.sleep(max(0, self._gathered_at + _GATHER_SECONDS - time.monotonic()))
        self._gathered_at = time.monotonic()

    def _judge_and_store(self, *group: tuple[Rows, Done]) -> None:
        def store() -> None:
            for rows, done in group:
                self._writer.write(rows, done, rows is not group[-1][0] or not self._exports.empty())

        self._judge()
        self._live.then_store(store)

    def _tend(self) -> None:
        if time.monotonic() >= self._tend_at:
            self._tend_at = time.monotonic() + _TEND_SECONDS
            self._orders.catch_up()
            self._writer.tend()
            try:
                self.breakers.tend()
            except Unavailable as error:
                logger.error("A circuit breaker could not be closed: %s", error)
            try:
                self._spending.tend()
            except Unavailable as error:
                logger.error("Budgets per hour and day could not be kept up: %s", error)

    def _judge(self) -> None:
        rows = Rows()
        try:
            for found in self._live.judge(time.monotonic()):
                if not (found.is_agents_own and found.finding.id in self._known_findings):
                    self._act_on(found, rows)
        except Exception:
            logger.exception("A session could not be judged. Its spans are stored all the same.")
        if rows.findings:
            self._writer.write(rows)

    def _act_on(self, found: Found, rows: Rows) -> None:
        finding = found.finding
        stops = finding.stops and not found.observing and not self._orders.spares(found.subject())
        if stops:
            try:
                if finding.detector in spend_limits.DETECTORS:
                    self._spending.enforce(finding.detector, found.step)
                else:
                    self._orders.enforce(found.session, finding, found.step.token)
                # A user's or a service's quota says nothing of the agent's health.
                is_quota = finding.detector.startswith(("budget_user", "budget_service"))
                if finding.action is Action.KILL and not is_quota:
                    run = found.step.stamp.run if found.step.stamp else self.locate(found.session)[1]
                    self.breakers.note_kill(found.session, run, found.step)
            except Unavailable as error:
                logger.error("Session %s could not be stopped: %s", printable(found.session, 80), error)
        if finding.id not in self._known_findings:
            self._known_findings[finding.id] = None
            rows.add_finding(found.session, finding)
            self._count(finding.action)
            if self._on_finding:
                self._on_finding(found, stops)
            logger.info(
                "%s", printable(f"{finding.action} in session {found.session}: {finding.message}", 500)
            )

    def _count(self, what: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[what] += amount

    def _weigh(self, export: _Export, size: int) -> None:
        with self._lock:
            if size > export.size and self._unanswered_bytes + size - export.size > MAX_UNANSWERED_BYTES:
                raise Unavailable("the server has more spans than it can take just now")
            self._unanswered_bytes += size - export.size
            export.size = size

    def _answer(self, export: _Export, outcome: Stored | Exception) -> None:
        self._weigh(export, 0)
        if isinstance(outcome, Stored):
            self._count("stored")
            export.answer.set_result(outcome)
        else:
            self._count("invalid" if isinstance(outcome, BadTrace) else "unavailable")
            # A copy has no traceback, whose frames would keep the body until a full garbage collection.
            is_refusal = isinstance(outcome, BadTrace | Unavailable)
            export.answer.set_exception(copy(outcome) if is_refusal else outcome)
