"""What is counted across sessions, as one process does it."""

from collections.abc import Callable

from loopstop_detection.policy import Policy
from loopstop_processor.breakers import Breakers
from loopstop_processor.order_book import OrderBook
from loopstop_processor.roster import Roster
from loopstop_processor.spending import Spending
from loopstop_processor.user_sessions import UserSessions


class Counting:
    """The pipeline asks for each part once."""

    def __init__(self, orders: OrderBook, roster: Roster) -> None:
        self._orders, self.roster = orders, roster

    def breakers(self, policy: Callable[[], Policy]) -> Breakers:
        return Breakers(lambda *whom: policy().rules(*whom).breaker, self._orders, self.roster)

    def spending(self, policy: Callable[[], Policy]) -> Spending:
        return Spending(policy, self._orders)

    def user_sessions(self) -> UserSessions:
        return UserSessions(self.roster)
