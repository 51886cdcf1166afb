"""What every part of a node shares: its connections, and its place among the others."""

from contextlib import ExitStack, closing

from loopstop_processor.cluster.connection import Connection, parse_urls
from loopstop_processor.cluster.leases import Leases


class Node:
    def __init__(self, urls: str) -> None:
        """Raises CannotStart."""
        with ExitStack() as stack:
            # Two connections, so that an order never queues behind spans.
            self.control = stack.enter_context(closing(Connection(parse_urls(urls), "orders")))
            self.spans = stack.enter_context(closing(Connection(parse_urls(urls), "spans")))
            self.leases = stack.enter_context(closing(Leases(self.control)))
            self.id = self.leases.node
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()
