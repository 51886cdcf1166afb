"""The parts of the kill switch, as a node of a cluster has them."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

from nats.aio.msg import Msg

from loopstop_processor.cluster.books import SharedOrderBook, SharedPolicyBook
from loopstop_processor.cluster.connection import FAILURES
from loopstop_processor.cluster.journal import SharedJournal
from loopstop_processor.cluster.node import Node
from loopstop_processor.cluster.packing import pack, unpack
from loopstop_processor.control_file import ControlFile
from loopstop_processor.switchboard import Switchboard

T = TypeVar("T")


class SharedSwitchboard(Switchboard):
    def __init__(self, node: Node, file: ControlFile) -> None:
        """Returns when the file has the cluster's orders. Raises CannotStart."""
        self._node = node
        with ExitStack() as stack:
            journal = stack.enter_context(closing(SharedJournal(file, node.control, node.id)))
            self.orders = orders = SharedOrderBook(journal)
            self.policy_book = policies = SharedPolicyBook(journal)

            def hand_over() -> None:
                orders.hand_over()
                policies.hand_over()

            journal.join(hand_over)
            self._stack = stack.pop_all()

    def relay(self, topic: str, shape: type[T], hear: Callable[[T], None]) -> Callable[[T], None]:
        connection, own = self._node.control, f"loopstop.{topic}.{self._node.id}"

        async def receive(message: Msg) -> None:
            if message.subject != own:
                hear(unpack(shape, message.data))

        async def send(packed: bytes) -> None:
            with suppress(*FAILURES):
                await connection.client.publish(own, packed)

        def tell(value: T) -> None:
            connection.spawn(send(pack(shape, value)))

        connection.set_up(lambda: connection.client.subscribe(f"loopstop.{topic}.*", cb=receive))
        return tell

    def close(self) -> None:
        self._stack.close()
