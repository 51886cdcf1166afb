"""What is asked of history, and what it answers."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from loopstop_detection.findings import Action
from loopstop_detection.report import Verdict

LONGEST_FILTER = 1000

Cursor = Annotated[str, Field(pattern="^([0-9]{1,13}-[0-9a-f]{16})?$")]


class SessionQuery(BaseModel):
    """A session must meet every filter that is given."""

    model_config = ConfigDict(extra="forbid", str_max_length=LONGEST_FILTER)

    q: str = Field(default="", description="Part of a session's id, user, service, agent or tool.")
    service: str = ""
    user: str = ""
    verdict: str = Field(default="", pattern="^(ok|warn|pause|kill)?$", description="As `live_verdict`.")
    detector: str = Field(default="", description="One that made a finding while the session ran.")
    fingerprint: str = Field(default="", description="That of one of its loops.")
    since_seconds: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="Heard from within this time."
    )
    limit: int = Field(default=50, ge=1, le=100_000)
    before: Cursor = Field(default="", description="The `cursor` of the last session on the page before.")


class SessionSummary(BaseModel):
    session_id: str
    services: list[str]
    users: list[str]
    started_at: datetime
    last_received_at: datetime
    steps: int = Field(description="Its spans of model calls, tool calls and hand-offs.")
    tokens: int | None
    live_verdict: Verdict = Field(description="The strongest action among the findings made while it ran.")
    finding: str = Field(description="The message of the strongest of those, or empty.")
    tension: float | None = Field(
        default=None, description="From 0 to 1. Null once the session is no longer live."
    )
    cursor: str = Field(description="Give it as `before` for the sessions that follow this one.")


class SessionPage(BaseModel):
    sessions: list[SessionSummary]
    next: str | None = Field(description="The cursor for the next page, if there is one.")


class LoopGroup(BaseModel):
    """The loops with one fingerprint."""

    fingerprint: str
    title: str
    detectors: list[str]
    action: Action = Field(description="The strongest.")
    service: str
    versions: list[str] = Field(description="Of the service. The one that looped most recently is last.")
    sessions: int
    loops: int
    stopped: int = Field(description="The loops that ended in a refusal.")
    wasted_steps: int
    wasted_tokens: int | None
    wasted_dollars: float | None
    first_seen: datetime = Field(description="In all that is stored, whatever time was asked for.")
    last_seen: datetime
    example_session: str = Field(description="The one with the most wasteful loop.")
    example_summary: str
