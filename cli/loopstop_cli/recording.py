"""One session, ready to be replayed."""

from dataclasses import dataclass, field
from typing import Any

from loopstop_detection.findings import Finding
from loopstop_detection.step import Step


@dataclass(frozen=True)
class Recording:
    session_id: str
    steps: list[Step]
    # A server's record. Files have only what their spans hold.
    live_findings: list[Finding] = field(default_factory=list)
    orders: list[dict[str, Any]] = field(default_factory=list)
