"""What a detector found, and what was done about it."""

from dataclasses import dataclass
from enum import StrEnum

from pydantic import BaseModel, ConfigDict, Field

from loopstop_detection.rules import Mode, Pause


class Action(StrEnum):
    """From the mildest to the strongest."""

    WARN = "warn"
    PAUSE = "pause"
    KILL = "kill"


# Each step makes one, and a frozen class is three times as slow to make.
@dataclass(slots=True, unsafe_hash=True)
class Mark:
    """Points at a step. Model calls, tool calls and hand-offs are numbered together, from 1."""

    number: int
    span_id: str


class Finding(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str = Field(description="The same for one detector and run, wherever the finding is made.")
    detector: str
    action: Action
    after_llm_calls: int
    after_tool_calls: int
    message: str
    steps: tuple[Mark, ...] = Field(description="The steps that show it; of many, the latest.")
    last_progress: Mark | None = Field(description="The step where progress ended, if any was made.")
    runs: tuple[str, ...] = Field(description="The runs that took part. None means the whole session.")
    mode: Mode = Field(description="Whether the policy has its action enforced, or only reported.")
    policy: str = Field(description="The hash of the policy that it was made under.")
    pause: Pause | None = Field(None, description="If its action is to pause: for how long, and what then.")

    @property
    def stops(self) -> bool:
        return self.mode == "enforce" and self.action is not Action.WARN


class Stop(BaseModel):
    """An agent's own record that it refused to go on."""

    model_config = ConfigDict(frozen=True)

    reason: str
    run: str
    finding: str | None = None
    order: str | None = None
