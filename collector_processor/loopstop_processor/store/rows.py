"""The rows that the writer inserts, column for column."""

import time
from dataclasses import dataclass, field
from typing import Any

from loopstop_detection.findings import Finding
from loopstop_detection.step import Step
from loopstop_processor.otlp.batch import Received

Row = list[Any]

# In the order of writing, so that a span is never stored without its chunks or its way to its session.
COLUMNS = {
    "chunks": ["session_id", "id", "content", "received_at"],
    "aliases": ["alias", "session_id", "received_at"],
    "findings": ["session_id", "id", "detector", "action", "body", "received_at"],
    "spans": [
        *("session_id", "trace_id", "span_id", "parent_span_id", "name", "kind"),
        *("service", "agent", "user", "model", "tool", "error", "input_tokens", "output_tokens"),
        *("started_at", "ended_at", "received_at", "token", "size"),
        *("envelope", "body", "chunk_ids"),
    ],
}
SESSION, BODY, CHUNK_IDS = (COLUMNS["spans"].index(name) for name in ("session_id", "body", "chunk_ids"))
RECEIVED_AT = COLUMNS["spans"].index("received_at")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


@dataclass(slots=True)
class Rows:
    spans: list[Row] = field(default_factory=list)
    aliases: list[Row] = field(default_factory=list)
    findings: list[Row] = field(default_factory=list)
    received_ms: int = field(default_factory=now_ms)

    def add_span(self, session_id: str, received: Received, step: Step) -> None:
        span, body = received.span, received.original.SerializeToString()
        self.spans.append([
            session_id, span.trace_id, span.span_id, span.parent_id, span.name, step.kind.value,
            step.service, step.agent, step.user, step.model, step.tool, step.error,
            step.input_tokens, step.output_tokens, step.start_ns, step.end_ns, self.received_ms,
            step.token, len(body), received.envelope, body, b"",
        ])  # fmt: skip

    def add_alias(self, alias: str, session_id: str) -> None:
        self.aliases.append([alias, session_id, self.received_ms])

    def add_finding(self, session_id: str, finding: Finding) -> None:
        body = finding.model_dump_json()
        self.findings.append(
            [session_id, finding.id, finding.detector, finding.action.value, body, self.received_ms]
        )
