"""A step: what one span means, whichever dialect it was written in."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from loopstop_detection.findings import Finding, Stop
from loopstop_detection.guards import UNGUARDED, Guarded
from loopstop_detection.messages import Message, Turn
from loopstop_detection.novelty.results import is_failure, is_not_yet
from loopstop_detection.seals import Seal
from loopstop_detection.stamps import Stamp
from loopstop_detection.text import is_placeholder

if TYPE_CHECKING:
    from loopstop_detection.twins import Call

_HANDOFF_TOOL = re.compile(r"(?:transfer(?:_back)?|hand_?off)_to_(.+)", re.IGNORECASE)


def handoff_target(tool: str) -> str:
    """The agent that a tool of this name passes control to, if it is named as a hand-off."""
    named = _HANDOFF_TOOL.fullmatch(tool)
    return named.group(1) if named else ""


def as_tool_name(agent: str) -> str:
    """An agent's name as frameworks spell it in the name of the tool that hands off to it."""
    return re.sub(r"\W", "_", agent).lower()


class Kind(StrEnum):
    MODEL = "model"
    TOOL = "tool"
    HANDOFF = "handoff"
    # Not a span of its own: one agent was seen to take up work that another gave it.
    DELEGATION = "delegation"
    # A tool call that a rate limit turned away, or that is put to the budgets before it runs.
    UNRUN = "unrun"
    # The agent's own word on how far it has come.
    PROGRESS = "progress"
    AGENT = "agent"
    OTHER = "other"


# In Python 3.11, `Kind.MODEL` takes ten times as long as a plain name, and each step asks dozens of times.
MODEL, TOOL, HANDOFF, DELEGATION = Kind.MODEL, Kind.TOOL, Kind.HANDOFF, Kind.DELEGATION
CALLS = frozenset({Kind.MODEL, Kind.TOOL, Kind.HANDOFF})
# These are judged too, but count as no call.
ASIDES = frozenset({Kind.UNRUN, Kind.PROGRESS})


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
    version: str = ""
    process: str = ""
    # The name of the agent's token that it was sent with. The server sets this.
    token: str = ""
    instrumentor: str = ""
    # Those whose spans of the same call were merged into this step.
    other_instrumentors: tuple[str, ...] = ()
    session: str = ""
    user: str = ""
    agent: str = ""
    stamp: Stamp | None = None
    seal: Seal | None = None
    guarded: Guarded = UNGUARDED

    model: str = ""
    provider: str = ""
    # Input tokens include the cached ones.
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    turn: Turn | None = None
    reply: Message | None = None
    response_id: str = ""
    # Whether a summary stands in for the history that this request would have held.
    compacted: bool = False
    # Whether the sender's limit on attributes cost this step its usage or its content.
    cut_short: bool = False

    tool: str = ""
    call_id: str = ""
    arguments: str | None = None
    result: str | None = None
    target: str = ""
    over_mcp: bool = False
    # On an agent's span: following another agent under the same parent means a hand-off.
    takes_turns: bool = False
    # What the agent says its world looks like. A call in another state is another call.
    state: str = ""
    # A delegation's target is this many agents below the first.
    depth: int = 0
    # What the engine made of a tool call, for a seal. It writes these, and never reads them.
    signature: int | None = None
    reworded: bool = False

    finding: Finding | None = None
    stop: Stop | None = None
    # The result that `failed` last read, and what it found.
    _read: tuple[str | None, bool] = field(default=(None, False), init=False, repr=False, compare=False)
    # Of a model call, what `twins.Call.of` made of it.
    as_call: "Call | None" = field(default=None, init=False, repr=False, compare=False)

    @property
    def actor(self) -> str:
        """Who took this step: its agent, or its service where agents have no names."""
        return self.agent or self.service or "the agent"

    @property
    def says(self) -> str | None:
        """The words of a model's reply, or None if they were not captured."""
        if self.reply is None:
            return None
        text = self.reply.text
        return None if text and is_placeholder(text) else text.strip()

    @property
    def failed(self) -> bool:
        if self.error:
            return True
        if self.seal:
            return self.seal.failed
        if self._read[0] is not self.result:
            self._read = (self.result, is_failure(self.result or ""))
        return self._read[1]

    @property
    def not_yet(self) -> bool:
        return self.seal.not_yet if self.seal else is_not_yet(self.result or "")

    @property
    def characters(self) -> tuple[int, int] | None:
        """The lengths of a model's request and reply, if both were captured."""
        if self.seal:
            return self.seal.characters
        return (self.turn.characters, len(self.reply.identity())) if self.turn and self.reply else None

    def count_cached(self, read: int | None, written: int | None) -> None:
        self.cache_read_tokens, self.cache_write_tokens = read or 0, written or 0
        cached = self.cache_read_tokens + self.cache_write_tokens
        # Some emitters leave cached tokens out of the input, which shows when there are more of them.
        if self.input_tokens is not None and self.input_tokens < cached:
            self.input_tokens += cached

    def call_tool(self, name: str, target: str = "") -> None:
        """Make this a call of the named tool, which is a hand-off if it has a target or is named as one."""
        self.tool = name
        self.target = target or handoff_target(name)
        self.kind = HANDOFF if self.target else TOOL

    def implied(self) -> "Step":
        """A blank step by the same agent, just before this one, for work that left no span."""
        return Step(
            self.trace_id,
            self.span_id,
            self.parent_id,
            start_ns=self.start_ns,
            end_ns=self.start_ns,
            service=self.service,
            version=self.version,
            token=self.token,
            agent=self.agent,
            stamp=self.stamp,
        )
