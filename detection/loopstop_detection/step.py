"""A step: what one span means, whichever dialect it was written in."""

import re
from dataclasses import dataclass
from enum import StrEnum

from loopstop_detection.findings import Finding, Stop
from loopstop_detection.messages import Message, Turn
from loopstop_detection.stamps import Stamp

_HANDOFF_TOOL = re.compile(r"(?:transfer(?:_back)?|hand_?off|delegate)_to_(.+)", re.IGNORECASE)


class Kind(StrEnum):
    MODEL = "model"
    TOOL = "tool"
    HANDOFF = "handoff"
    # Not a span of its own: one agent was seen to take up work that another gave it.
    DELEGATION = "delegation"
    AGENT = "agent"
    OTHER = "other"


CALLS = frozenset({Kind.MODEL, Kind.TOOL, Kind.HANDOFF})


@dataclass(slots=True)
class Step:
    """Content that was not captured is None, and is never equal to anything."""

    trace_id: str
    span_id: str
    parent_id: str
    start_ns: int
    end_ns: int
    kind: Kind = Kind.OTHER
    error: bool = False

    service: str = ""
    process: str = ""
    instrumentor: str = ""
    session: str = ""
    user: str = ""
    agent: str = ""
    stamp: Stamp | None = None

    model: str = ""
    input_tokens: int | None = None
    output_tokens: int | None = None
    turn: Turn | None = None
    reply: Message | None = None

    tool: str = ""
    call_id: str = ""
    arguments: str | None = None
    result: str | None = None
    target: str = ""

    finding: Finding | None = None
    stop: Stop | None = None

    @property
    def actor(self) -> str:
        """Who took this step: its agent, or its service where agents have no names."""
        return self.agent or self.service or "the agent"

    def call_tool(self, name: str, target: str = "") -> None:
        """Make this a call of the named tool, which is a hand-off if it has a target or is named as one."""
        self.tool = name
        self.target = target or (named.group(1) if (named := _HANDOFF_TOOL.fullmatch(name)) else "")
        self.kind = Kind.HANDOFF if self.target else Kind.TOOL

    def implied(self) -> "Step":
        """A blank step by the same agent, just before this one, for work that left no span."""
        return Step(
            self.trace_id,
            self.span_id,
            self.parent_id,
            start_ns=self.start_ns,
            end_ns=self.start_ns,
            service=self.service,
            agent=self.agent,
            stamp=self.stamp,
        )
