"""The report on a stored session."""

from pydantic import Field

from loopstop_detection import replay
from loopstop_detection.policy import Policy
from loopstop_detection.report import Report, each_once
from loopstop_processor.order_book import OrderBook, OrderRecord
from loopstop_processor.store.reader import Reader
from loopstop_processor.store.steps import steps_to_replay


class StoredReport(Report):
    orders: list[OrderRecord] = Field(description="Orders that named this session, or that stopped it.")


def stored_report(name: str, reader: Reader, orders: OrderBook, policy: Policy) -> StoredReport | None:
    """Replay the spans as `analyze` does, so late ones count, and add the record of what was enforced."""
    session = reader.names(name)
    steps, notes = steps_to_replay(reader, session)
    if not steps:
        return None
    report = replay.report(session.id, steps, policy)
    report.notes += notes
    report.live_findings = each_once(report.live_findings + reader.findings(session))
    return StoredReport(**dict(report), orders=orders.concerning(session.every))
