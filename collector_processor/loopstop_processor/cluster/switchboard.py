"""The parts of the kill switch, as a node of a cluster has them."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TypeVar

from loopstop_processor.cluster.books import SharedOrderBook, SharedPolicyBook
from loopstop_processor.cluster.breakers import Trials
from loopstop_processor.cluster.counting import SharedCounting
from loopstop_processor.cluster.deletions import SharedDeletionBook, SharedKeeper
from loopstop_processor.cluster.journal import SharedJournal
from loopstop_processor.cluster.lookout import SharedLookout
from loopstop_processor.cluster.node import Node
from loopstop_processor.cluster.packing import pack, unpack
from loopstop_processor.cluster.quotas import SharedQuotas
from loopstop_processor.cluster.roster import SharedRoster
from loopstop_processor.cluster.sweeper import Sweeper
from loopstop_processor.cluster.wire import Wire
from loopstop_processor.control_file import ControlFile
from loopstop_processor.lookout import Lookout
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.switchboard import Switchboard
from loopstop_processor.upkeep.keeper import Holders, Keeper
from loopstop_processor.upkeep.retention import Retention

T = TypeVar("T")


class SharedSwitchboard(Switchboard):
    def __init__(self, node: Node, file: ControlFile) -> None:
        """Returns when the file has the cluster's orders. Raises CannotStart."""
        self._node = node
        with ExitStack() as stack:
            journal = stack.enter_context(closing(SharedJournal(file, node.control, node.id)))
            self.orders = orders = SharedOrderBook(journal)
            self.policy_book = policies = SharedPolicyBook(journal)
            self._trials = Trials(orders)
            self._deletions = SharedDeletionBook(orders)

            def hand_over() -> None:
                orders.hand_over()
                policies.hand_over()

            journal.join(hand_over)
            # Of what was deleted while this node was away.
            file.empty_log()
            stack.enter_context(closing(Sweeper(journal.log, self._deletions)))
            self._wire = Wire(node.control, node.id)
            self._roster = stack.enter_context(closing(SharedRoster(self._wire)))
            self.counting = stack.enter_context(
                closing(SharedCounting(node, orders, self._roster, self._trials))
            )
            self.quotas = stack.enter_context(closing(SharedQuotas(self._wire, node.leases)))
            self._stack = stack.pop_all()

    def lookout(self, pipeline: Pipeline) -> Lookout:
        return SharedLookout(pipeline, self.orders, self._roster, self._wire, self._node.leases, self._trials)

    def keeper(self, holders: Holders, wanted: Retention | None) -> Keeper:
        return SharedKeeper(holders, wanted, self._deletions, self._wire, self._node.leases)

    def relay(self, topic: str, shape: type[T], hear: Callable[[T], None]) -> Callable[[T], None]:
        def receive(sender: str, _: str, packed: bytes) -> None:
            if sender != self._node.id:
                hear(unpack(shape, packed))

        self._wire.listen(topic, receive)
        return lambda value: self._wire.tell(topic, pack(shape, value))

    def close(self) -> None:
        self._stack.close()
