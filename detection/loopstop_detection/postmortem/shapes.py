"""What a post-mortem holds. The terminal, the pages and the API all show this."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from loopstop_detection.findings import Action
from loopstop_detection.report import Report

LONGEST_TEXT = 4000


class StepView(BaseModel):
    """Its texts are cut at 4,000 characters, and are null where they were not captured."""

    number: int
    kind: Literal["model", "tool", "handoff"]
    span_id: str
    agent: str
    name: str = Field(description="The model, the tool, or the agent that was handed to.")
    at_seconds: float = Field(description="Since the session began.")
    seconds: float
    novelty: Literal["new", "repeated", "reworded", "undecided"]
    failed: bool
    given: str | None = Field(description="A tool's arguments, or the prompt that a request added.")
    gave: str | None = Field(description="A tool's result, or the words of a reply.")
    asks_for: list[str] = Field(description="The tools that a reply called.")
    tokens: int | None = None
    is_estimate: bool = Field(False, description="Whether `tokens` goes by the length of the text.")
    dollars: float | None = None


class Cost(BaseModel):
    steps: int
    seconds: float = Field(description="During which at least one of the steps was running.")
    tokens: int | None = Field(description="Null if no step gave any.")
    dollars: float | None = Field(description="Null if no step has a price.")
    is_estimate: bool = Field(description="Whether some tokens go by the length of the text.")
    is_partial: bool = Field(description="Whether some model calls lack tokens, or some a price.")


class Trigger(BaseModel):
    step: int
    tool: str
    text: str


class Loop(BaseModel):
    """One stall, or one finding of another kind, such as a budget's."""

    fingerprint: str = Field(description="The same for one fault in any session, user or version.")
    title: str = Field(description="What all loops with this fingerprint have in common.")
    summary: str
    detector: str
    action: Action
    finding: str
    service: str
    version: str
    agents: list[str]
    tools: list[str]
    began_at: datetime
    last_progress: int | None
    onset: int
    found_at: int
    end: int
    stopped_at: int | None = Field(description="The last step before the agent was refused, if it was.")
    waste: Cost | None = Field(description="The steps that brought nothing new. Null if it is no stall.")
    avoidable: Cost | None = Field(description="The part of the waste that came after it was found.")
    trigger: Trigger | None
    advice: str
    exemption: str = Field(description="Policy lines that would spare it, if it was healthy.")


class Stretch(BaseModel):
    """One row of the timeline: a step, or many that are folded."""

    numbers: list[int]
    label: str
    kind: Literal["model", "tool", "handoff", "fold"]
    agents: list[str]
    names: list[str] = Field(description="Its tools and hand-offs or, if it has none, its models.")
    gist: str = Field(description="What its first tool call, or else its first step, was given and gave.")
    failed: bool
    period: int | None = Field(description="The steps in one lap, if they come in laps.")
    loop: int | None = Field(description="Its place in `loops`, if these are a loop's steps.")
    cost: Cost


class Bar(BaseModel):
    """The tokens and dollars of one step or, in a long session, of several."""

    first: int
    last: int
    tokens: int
    wasted_tokens: int
    dollars: float
    wasted_dollars: float


class Edge(BaseModel):
    source: str
    target: str
    kind: Literal["call", "handoff", "then"] = Field(
        description="From an agent to a tool, from an agent to an agent, or from a loop's tool to its next."
    )
    times: int
    times_in_loop: int


class Halt(BaseModel):
    after_step: int
    reason: str


class Outline(BaseModel):
    """All but the steps' texts, which are most of a long session's size."""

    report: Report
    summary: str
    loops: list[Loop] = Field(description="The most wasteful first.")
    waste: Cost | None = Field(description="Of all its loops together.")
    total: Cost
    halts: list[Halt]
    timeline: list[Stretch]
    bars: list[Bar]
    edges: list[Edge]


class PostMortem(Outline):
    steps: list[StepView] = Field(description="Step `n` is at index `n - 1`.")
