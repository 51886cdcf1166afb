"""The parts of the kill switch, as one process has them. `cluster/switchboard.py` has them for several."""

from collections.abc import Callable
from typing import TypeVar

from loopstop_processor.control_file import ControlFile
from loopstop_processor.counting import Counting
from loopstop_processor.journal import Journal
from loopstop_processor.lookout import Lookout
from loopstop_processor.order_book import OrderBook
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.policy_book import PolicyBook
from loopstop_processor.quotas import Quotas
from loopstop_processor.roster import Roster
from loopstop_processor.upkeep.keeper import Holders, Keeper
from loopstop_processor.upkeep.retention import Retention

T = TypeVar("T")


class Switchboard:
    def __init__(self, file: ControlFile) -> None:
        with file.held() as db:
            # If this file was a node's copy, it is one no more, and a cluster has to take it in afresh.
            db.execute("DROP TABLE IF EXISTS cluster_place")
        journal = Journal(file)
        self.orders = OrderBook(file, journal)
        self.policy_book = PolicyBook(file, journal)
        self.counting = Counting(self.orders, Roster())
        self.quotas = Quotas()

    def lookout(self, pipeline: Pipeline) -> Lookout:
        return Lookout(pipeline, self.orders)

    def keeper(self, holders: Holders, wanted: Retention | None) -> Keeper:
        return Keeper(holders, wanted)

    def relay(self, topic: str, shape: type[T], hear: Callable[[T], None]) -> Callable[[T], None]:
        """Returns a function that has each other node `hear` something. Neither may wait."""
        return lambda _: None

    def close(self) -> None:
        pass
