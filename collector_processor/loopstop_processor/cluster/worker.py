"""The way of a span through a cluster: any node sorts it into a partition, whose holder does the rest."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from loopstop_detection.dialects import read_step
from loopstop_detection.ordering import UNSTAMPED_WAIT
from loopstop_detection.policy import Policy
from loopstop_detection.recent import Recent
from loopstop_detection.step import CALLS, Step
from loopstop_detection.text import printable
from loopstop_processor.cluster import parcels
from loopstop_processor.cluster.feed import Delivery
from loopstop_processor.cluster.held import HeldSessions
from loopstop_processor.cluster.node import Node
from loopstop_processor.cluster.outbox import Outbox
from loopstop_processor.cluster.parcels import Addressed, Parcel, Parcels
from loopstop_processor.cluster.partitions import Partitions, QueueSettings, lease_of
from loopstop_processor.cluster.shares import Shares
from loopstop_processor.cluster.sorting import TRACES, Sorter
from loopstop_processor.cluster.telling import Teller
from loopstop_processor.errors import Unavailable
from loopstop_processor.live import Found
from loopstop_processor.order_book import OrderBook
from loopstop_processor.otlp.batch import Batch
from loopstop_processor.pipeline import MAX_UNANSWERED_BYTES, Gauge, Pipeline, Stored, _Export
from loopstop_processor.recall import Recall
from loopstop_processor.recall.past import key_of
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store.rows import Rows
from loopstop_processor.store.writer import Writer

logger = logging.getLogger("loopstop.cluster")

Outcome = Future[Unavailable | None]

# Exports wait behind these, so the backlog is left in JetStream.
_MOST_UNREAD_BYTES = 4 << 20
# By all feeds together. NATS hangs up on a client that is 64 MB behind.
_MESSAGES_ASKED_FOR = 64
_FAREWELL_SECONDS = 5.0


class Worker(Pipeline):
    """`submit` answers once JetStream has the spans. The same thread judges those of this node's share."""

    _sessions_class = HeldSessions
    _live: HeldSessions

    def __init__(
        self,
        node: Node,
        settings: QueueSettings,
        policy: Policy,
        orders: OrderBook,
        writer: Writer,
        on_finding: Callable[[Found, bool], None],
        recall: Recall,
        **more: Any,
    ) -> None:
        """Raises CannotStart."""
        self._node, self._recall = node, recall
        self.partitions = Partitions(node.spans, settings)
        self._sorter, self._outbox = Sorter(self.partitions), Outbox(node.spans, self.partitions)
        self._teller = Teller(node, on_finding)
        # Where the spans of each trace with no session are sent on to.
        self._routes: Recent[str, int] = Recent(TRACES)
        # Rows on their way to the store, and since when.
        self._storing: dict[Outcome, float] = {}
        self._in_hand: Counter[str] = Counter()
        self._shares = Shares(node, self.partitions, self, lambda: not writer.failing)
        self._divided = threading.Event()
        super().__init__(policy, orders, writer, self._teller.found, recall, **more)
        self._live.divide(self.partitions)
        self._divided.set()
        self._shares.start()

    def owner(self, session: str) -> str | None:
        """The node that judges the session with this id. One that has no id may be at any node."""
        return self._node.leases.holder(lease_of(self.partitions.of(session)))

    def health(self) -> dict[str, bool]:
        is_in_touch = self._node.spans.is_connected and self._node.leases.is_current
        return super().health() | {"queue": is_in_touch and not self._outbox.failing}

    def gauges(self) -> list[Gauge]:
        feeds = self._shares.feeds.values()
        lag = max((feed.lag_seconds for feed in feeds), default=0)
        return [
            ("nodes", "Nodes in the cluster.", len(self._node.leases.members())),
            ("partitions", "Partitions in the cluster.", self.partitions.count),
            ("partitions_held", "Those that this node judges.", len(feeds)),
            ("queue_lag_seconds", "How long their latest messages had waited, at most.", lag),
            ("queue_parked", "Messages that are judged and await the store.", self._shares.parked),
            ("queue_unreadable", "Parcels of spans that were given up on.", self.counts()["unreadable"]),
            ("queue_failing", "1 if spans cannot be queued.", int(not self.health()["queue"])),
        ]

    def close(self) -> None:
        self._shares.close()
        super().close()
        self._outbox.close()
        self._teller.close()

    def take(self, delivery: Delivery) -> None:
        self._hold(unread=len(delivery.body), unsettled=len(delivery.body))
        self._exports.put(partial(self._work_on, delivery))

    def room(self) -> int:
        if self._in_hand["unread"] > _MOST_UNREAD_BYTES or self._in_hand["unsettled"] > MAX_UNANSWERED_BYTES:
            return 0
        return max(1, _MESSAGES_ASKED_FOR // (len(self._live.held) or 1))

    def gain(self, partitions: set[int]) -> None:
        self._recall.survey()
        self.on_take_over()
        self._exports.put(lambda: self._live.held.update(partitions))

    def lose(self, partitions: set[int], unstored: list[list[int]], is_orderly: bool) -> None:
        told: Future[None] = Future()

        def between_messages() -> None:
            self._live.give_up(partitions, [key for keys in unstored for key in keys], is_orderly)
            _when_all(self._see_off(), lambda _: told.set_result(None))

        self._exports.put(between_messages)
        wait([told], _FAREWELL_SECONDS)

    def _run(self) -> None:
        self._divided.wait()
        super()._run()

    def _accept(self, export: _Export, batch: Batch) -> None:
        sorted_out, stored = (
            self._sorter.sort(batch.spans, export.token),
            Stored(batch.rejected, batch.first_fault),
        )

        def answer(outcome: Outcome) -> None:
            if refusal := outcome.result():
                self._exports.put(partial(self._sorter.take_back, sorted_out))
            self._answer(export, refusal or stored)

        self._outbox.send(sorted_out).add_done_callback(answer)

    def _work_on(self, delivery: Delivery) -> None:
        size, outcomes = len(delivery.body), []
        self._hold(unread=-size)

        def settle(is_safe: bool) -> None:
            self._hold(unsettled=-size)
            delivery.settle(is_safe)

        if delivery.partition not in self._live.held:
            settle(False)
            return
        for label, request in parcels.split(delivery.body):
            try:
                outcomes += self._unpack(parcels.unpacked(label, request), delivery)
            except Exception as error:
                # Tried again, it would fail again, and keep its place in the queue for ever.
                self._count("unreadable")
                logger.error(
                    "A parcel of spans cannot be read, and is dropped: %s", printable(repr(error), 200)
                )
        delivery.body = b""
        _when_all(outcomes, settle)

    def _unpack(self, parcel: Parcel, delivery: Delivery) -> list[Outcome]:
        live, onward = self._live, Parcels(parcel.token)
        for trace, session in parcel.names:
            live.name(trace, session)
            if (home := self._routes.pop(trace, delivery.partition)) not in live.held:
                onward[home].names.append((trace, session))
        # A full queue takes nothing more, and empties only if this is acknowledged.
        keeps_all = delivery.is_retry and self._outbox.failing
        rows, own, steps, homes = Rows(), [], [], []
        for addressed in right_of_way.giving_way(parcel.spans):
            step = read_step(addressed.received.span)
            step.token, step.session = parcel.token, step.session or addressed.session
            session = live.named(step)
            home = (
                self.partitions.of(session) if session else self._route(step, addressed, delivery.partition)
            )
            if home in live.held:
                own.append(addressed.received)
                steps.append(step)
                homes.append(None if session else home)
                continue
            onward[home].spans.append(Addressed(addressed.received, session, home))
            if keeps_all:
                rows.add_span(session or step.trace_id, addressed.received, step)
            elif session and not step.session:
                live.note_passing(step)
        delivery.keys += map(key_of, steps)
        for session, judged_in in zip(self._observe(own, steps, parcel.token, rows), homes, strict=True):
            if judged_in is not None:
                live.note_home(session, judged_in)
        for move in parcel.moves:
            live.receive(move, parcel.token, delivery.partition, time.monotonic(), self._is_store_abreast())
        forwarded = [self._outbox.send(onward)] if onward else []
        stored = self._store_later()
        self._judge_and_store((rows, stored.set_result))
        return [stored] if keeps_all else [stored, *forwarded]

    def _route(self, step: Step, addressed: Addressed, partition: int) -> int:
        """The first call of a trace settles where all of it goes."""
        if self.partitions.of(step.trace_id) != partition:
            return partition
        home = self._routes.get(step.trace_id, addressed.home)
        if step.kind in CALLS:
            self._routes[step.trace_id] = home
        return home

    def _judge(self) -> None:
        super()._judge()
        self._see_off()

    def _see_off(self) -> list[Outcome]:
        """Tell the holders of the sessions that have left, once all that has been seen here is stored."""
        if not (departures := self._live.take_departures()):
            return []
        by_token: dict[str, Parcels] = {}
        for partition, token, move in departures:
            by_token.setdefault(token, Parcels(token))[partition].moves.append(move)
        # Their findings are written ahead of this.
        self._writer.write(Rows(), self._store_later().set_result)
        told: Outcome = Future()

        def tell(_: bool) -> None:
            _when_all([self._outbox.send(one) for one in by_token.values()], lambda _: told.set_result(None))

        _when_all(self._storing.copy(), tell)
        return [told]

    def _is_store_abreast(self) -> bool:
        oldest = min(self._storing.copy().values(), default=math.inf)
        return time.monotonic() - oldest < UNSTAMPED_WAIT and not self._shares.parked

    def _store_later(self) -> Outcome:
        stored: Outcome = Future()
        self._storing[stored] = time.monotonic()
        stored.add_done_callback(self._storing.pop)
        return stored

    def _hold(self, **sizes: int) -> None:
        with self._lock:
            self._in_hand.update(sizes)


def _when_all(outcomes: Iterable[Outcome], then: Callable[[bool], None]) -> None:
    """`then` hears whether none failed, on the thread that ends the last."""
    every = list(outcomes)
    # Popping is atomic, so exactly one gets the True.
    turns = [True, *[False] * len(every)]

    def one_less(_: object = None) -> None:
        if turns.pop():
            then(not any(outcome.result() for outcome in every))

    for outcome in every:
        outcome.add_done_callback(one_less)
    one_less()
