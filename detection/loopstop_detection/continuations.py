"""Finding the conversation that a request continues."""

from collections import OrderedDict
from typing import Generic, TypeVar

from loopstop_detection.messages import Links

T = TypeVar("T")


class Continuations(Generic[T]):
    """Open ends of conversations. Each can be claimed once, so identical conversations stay apart."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._tickets = 0
        self._offers: OrderedDict[int, tuple[Links, T]] = OrderedDict()
        self._by_link: dict[int, dict[int, None]] = {}

    def offer(self, links: Links, value: T) -> int:
        """Leave `value` for whoever comes with one of these links. Returns a ticket for `withdraw`."""
        ticket = self._tickets
        self._tickets += 1
        self._offers[ticket] = (links, value)
        for link in links:
            self._by_link.setdefault(link, {})[ticket] = None
        if len(self._offers) > self._limit:
            self.withdraw(next(iter(self._offers)))
        return ticket

    def claim(self, links: Links) -> T | None:
        """Take the newest offer under the first of these links that has one."""
        for link in links:
            if tickets := self._by_link.get(link):
                return self.withdraw(next(reversed(tickets)))
        return None

    def peek(self, links: Links) -> T | None:
        """What `claim` would give."""
        tickets = next((self._by_link[link] for link in links if link in self._by_link), None)
        return self._offers[next(reversed(tickets))][1] if tickets else None

    def withdraw(self, ticket: int) -> T | None:
        links, value = self._offers.pop(ticket, ((), None))
        for link in set(links):
            del self._by_link[link][ticket]
            if not self._by_link[link]:
                del self._by_link[link]
        return value
