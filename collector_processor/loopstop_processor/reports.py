"""The report on a stored session."""

from collections.abc import Iterator

from pydantic import Field

from loopstop_detection import replay
from loopstop_detection.dialects import read_step
from loopstop_detection.policy import Policy
from loopstop_detection.report import Report, each_once
from loopstop_detection.step import Step
from loopstop_processor.order_book import OrderBook, OrderRecord
from loopstop_processor.otlp.batch import Batch
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store.reader import Reader


class StoredReport(Report):
    orders: list[OrderRecord] = Field(description="Orders that named this session, or that stopped it.")


def stored_report(name: str, reader: Reader, orders: OrderBook, policy: Policy) -> StoredReport | None:
    """Replay the spans as `analyze` does, so late ones count, and add the record of what was enforced."""
    session = reader.names(name)
    batch = Batch()
    batch.add(reader.spans(session))
    if not batch.spans:
        return None
    report = replay.report(session.id, _steps(batch), policy)
    report.live_findings = each_once(report.live_findings + reader.findings(session))
    return StoredReport(**dict(report), orders=orders.concerning(session.every))


def _steps(batch: Batch) -> Iterator[Step]:
    for received in batch.spans:
        right_of_way.give_way()
        yield read_step(received.span)
