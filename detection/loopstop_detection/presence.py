"""What a process tells the server of itself: the work in it, and what it has done about each order."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from loopstop_detection.matches import Name, Text

MOST_WORK = 5000


class Acknowledgement(BaseModel):
    model_config = ConfigDict(frozen=True)

    order: Name
    state: Literal["received", "waiting", "stopped", "ended"] = Field(
        description="`received` says that the process holds the order, and with a session, that it reached "
        "that work. The work was then held by a pause, or refused, or it ended by itself."
    )
    process: Name
    service: Text = ""
    session: Text = ""
    clock_ns: int = Field(0, ge=0, lt=2**63, description="The time by the process's own clock.")


class Work(BaseModel):
    """One agent at work in one session."""

    model_config = ConfigDict(frozen=True)

    session: Name
    run: Text = ""
    agent_path: tuple[Text, ...] = ()
    user: Text = ""
    callers: tuple[Text, ...] = ()


class Presence(BaseModel):
    model_config = ConfigDict(frozen=True)

    process: Name
    service: Text = ""
    resource: dict[Text, Text] = Field(default_factory=dict)
    work: tuple[Work, ...] = Field((), max_length=MOST_WORK)
    policy_version: int | None = Field(
        None, description="Of the server's policy: 0 if it cannot read that, and null if it has its own."
    )
    leaving: bool = Field(False, description="Whether the process is about to exit.")
