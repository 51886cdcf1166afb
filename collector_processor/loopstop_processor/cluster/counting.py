"""What is counted across sessions, as a node of a cluster does it."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from loopstop_detection.policy import Policy
from loopstop_processor.breakers import Breakers
from loopstop_processor.cluster.breakers import RunName, RunState, SharedBreakers, Trials
from loopstop_processor.cluster.node import Node
from loopstop_processor.cluster.roster import SharedRoster
from loopstop_processor.cluster.spending import GRANT_SECONDS, Amount, SharedSpending, Slice
from loopstop_processor.cluster.tally import Tally
from loopstop_processor.cluster.user_sessions import PlaceName, SharedUserSessions
from loopstop_processor.counting import Counting
from loopstop_processor.order_book import OrderBook
from loopstop_processor.spending import Spending
from loopstop_processor.user_sessions import Place, UserSessions

# A new node knows the runs and the sessions of this long ago.
_KEPT_SECONDS = 900
_MOST_NEWS = 200_000


class SharedCounting(Counting):
    def __init__(self, node: Node, orders: OrderBook, roster: SharedRoster, trials: Trials) -> None:
        """Raises CannotStart."""
        super().__init__(orders, roster)
        self._shared, self._trials = roster, trials
        with ExitStack() as stack:

            def tally(name: str, line: Any, max_age: float, most_news: int | None) -> Tally[Any, Any]:
                return stack.enter_context(
                    closing(Tally(node.control, node.id, name, line, max_age, most_news))
                )

            self._spend = tally("spend", tuple[Slice, Amount], GRANT_SECONDS, None)
            self._runs = tally("runs", tuple[RunName, RunState], _KEPT_SECONDS, _MOST_NEWS)
            self._places = tally("places", tuple[PlaceName, Place | None], _KEPT_SECONDS, _MOST_NEWS)
            self._stack = stack.pop_all()

    def breakers(self, policy: Callable[[], Policy]) -> Breakers:
        return SharedBreakers(
            lambda *whom: policy().rules(*whom).breaker, self._orders, self._shared, self._trials, self._runs
        )

    def spending(self, policy: Callable[[], Policy]) -> Spending:
        return SharedSpending(policy, self._orders, self._spend)

    def user_sessions(self) -> UserSessions:
        return SharedUserSessions(self.roster, self._places)

    def close(self) -> None:
        self._stack.close()
