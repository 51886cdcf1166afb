"""The report on one session."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from loopstop_detection.findings import Finding, Stop
from loopstop_detection.guards import Interventions

Verdict = Literal["ok", "warn", "pause", "kill"]


class Report(BaseModel):
    session_id: str
    verdict: Verdict = Field(description="The strongest action among `findings`.")
    llm_calls: int
    tool_calls: int
    handoffs: int
    input_tokens: int | None
    output_tokens: int | None
    findings: list[Finding] = Field(description="What the policy finds in all the spans that are here now.")
    dollars: float | None = Field(description="Null unless every model call with tokens has a price.")
    tension: float = Field(description="From 0 to 1, after the last step.")
    runs: int
    spans: int
    services: list[str]
    started_at: datetime
    ended_at: datetime
    live_findings: list[Finding] = Field(description="What was found at the time, by an agent or the server.")
    stops: list[Stop] = Field(description="Each time that an agent refused to go on.")
    interventions: Interventions = Interventions()
    notes: list[str] = Field(description="What could not be checked, and why.")


def verdict(findings: list[Finding]) -> Verdict:
    actions = {finding.action.value for finding in findings}
    strongest_first: tuple[Verdict, ...] = ("kill", "pause", "warn")
    return next((action for action in strongest_first if action in actions), "ok")


def each_once(findings: list[Finding]) -> list[Finding]:
    first: dict[str, Finding] = {}
    for finding in findings:
        first.setdefault(finding.id, finding)
    return list(first.values())
