"""What a detector found, and what was done about it."""

from enum import StrEnum

from pydantic import BaseModel, ConfigDict, Field


class Action(StrEnum):
    """From the mildest to the strongest."""

    WARN = "warn"
    KILL = "kill"


class Finding(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str = Field(description="The same for one detector and run, wherever the finding is made.")
    detector: str
    action: Action
    after_llm_calls: int
    after_tool_calls: int
    message: str
    runs: tuple[str, ...] = Field(description="The runs that took part, the one that set it off first.")
    steps: tuple[str, ...] = Field(description="Ids of the spans that show it.")
    policy: str = Field(description="The hash of the policy that it was made under.")


class Stop(BaseModel):
    """An agent's own record that it refused to go on."""

    model_config = ConfigDict(frozen=True)

    reason: str
    run: str
    finding: str | None = None
    order: str | None = None
