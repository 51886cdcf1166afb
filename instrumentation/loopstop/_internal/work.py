"""What this process knows of the work in it: sessions, the scopes that name them, and conversations."""

import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from weakref import WeakSet

from opentelemetry.trace import SpanContext

from loopstop._internal.belonging import Loan, current_scope, is_left_elsewhere, latest_conversation
from loopstop._internal.errors import AgentKilled
from loopstop._internal.laps import Course
from loopstop._internal.scratchpad import Scratchpad
from loopstop_detection.findings import Finding
from loopstop_detection.gains import Gains
from loopstop_detection.lookout import Danger, Lookout
from loopstop_detection.matches import Subject
from loopstop_detection.messages import History, Links, ToolCall
from loopstop_detection.policy import Policy
from loopstop_detection.recent import Recent
from loopstop_detection.runs import Prompts
from loopstop_detection.session import Session

if TYPE_CHECKING:
    from loopstop._internal.tool_call import RunningTool

# A delegation cycle would grow the path, and the header that carries it, without end.
LONGEST_PATH = 16
_RUNS = 64
_CALLS = 256
_CONVERSATIONS = 1024


def new_id() -> str:
    return secrets.token_hex(8)


class LocalSession:
    """The part of a session that runs in this process."""

    def __init__(self, session_id: str, policy: Policy) -> None:
        self.id = session_id
        self.engine = Session(policy)
        self.lookout = Lookout(policy) if "warn_model" in policy.guards_in_use else None
        # Tool calls that have begun and not ended, by run and ledger.
        self.under_way: Counter[tuple[str, str]] = Counter()
        # The conversations that have made a request, and the scopes of traced tools.
        self.calls: WeakSet[Conversation | Scope] = WeakSet()
        self.prompts = Prompts(policy.pacing.seconds)
        self.stream = new_id()
        self.sequence = 0
        self.run = ""
        self.active_ns = 0
        # When its last pause ended.
        self.resumed_ns = 0
        # These are the latch: a run that is in here, or any run of a spent session, is refused from now on.
        self._kills: Recent[str, Finding] = Recent(_RUNS)
        self._spent: Finding | None = None
        # The findings and stops that have been told, so that each is told once.
        self.told: Recent[str, None] = Recent(_RUNS)
        self.last_refusal = ""
        # By the digest of their prompts, so that a job cannot slip past its kill by starting over.
        self.refused_runs: Recent[int, str] = Recent(_RUNS)
        self.traced_calls: Recent[str, None] = Recent(_CALLS)
        # The agents that have passed the gate since the last kill, which a breaker does not take for new.
        self.admitted: Recent[str, None] = Recent(_RUNS)
        self.era: object = None
        self.news = 0

    def follow(self, policy: Policy) -> None:
        self.engine.follow(policy)
        self.prompts.pause_ns = policy.pacing.seconds * 1e9
        self.lookout = (self.lookout or Lookout(policy)) if "warn_model" in policy.guards_in_use else None
        if self.lookout:
            self.lookout.follow(policy)

    def note_traced(self, call_id: str) -> None:
        if call_id:
            self.traced_calls[call_id] = None

    def latch(self, finding: Finding) -> None:
        if not finding.runs:
            self._spent = self._spent or finding
        for run in finding.runs:
            self._kills[run] = self._kills.get(run) or finding

    def kill_on(self, run: str) -> Finding | None:
        return self._kills.get(run) or self._spent


@dataclass
class Block:
    """A `session()` block or a framework's entry point. While open, it turns an Unwind into AgentKilled."""

    # The framework's agent, if it is one's entry point.
    owner: object = None
    open: bool = True
    refusal: AgentKilled | None = None
    unwinds: bool = True
    # An agent inside it was killed, which a framework may have taken for a tool's error.
    lost_an_agent: bool = False


@dataclass(eq=False)
class Scope:
    """What a `session()` block or a running tool says about the work inside it."""

    session_id: str
    user: str
    agent_path: tuple[str, ...]
    # The run that this work is part of. If empty, its prompts start runs.
    run: str
    parent: SpanContext | None
    block: Block | None = None
    # How many agents stand above this one. The path is cut short, and this is not. -1 is outside any.
    depth: int = -1
    conversations: deque["Conversation"] = field(default_factory=deque)
    one_conversation: bool = False
    # If it is a graph: what is remembered of its laps, and its own place among them.
    course: tuple[Course, int] | None = None
    is_team: bool = False
    calls_in_text: Callable[[str], Sequence[ToolCall]] | None = None
    # The tool that is running here, and whether it is a framework's, which may go on to call a guarded one.
    tool: str = ""
    wraps_function: bool = False
    tool_is_over: bool = False
    running: "RunningTool | None" = None
    # The signets of the processes that handed this work down, so that an order on one of them reaches it.
    callers: tuple[str, ...] = ()

    def subject(self, process: Subject) -> Subject:
        return replace(
            process,
            session=self.session_id,
            run=self.run,
            agent_path=self.agent_path,
            user=self.user,
            callers=self.callers,
        )

    def is_at_work(self) -> bool:
        return not self.tool_is_over and (self.block is None or self.block.open)

    def add(self, conversation: "Conversation") -> None:
        # The first is kept: it is the agent's own.
        if len(self.conversations) >= _CONVERSATIONS:
            del self.conversations[1]
        self.conversations.append(conversation)

    def take_wrapper_of(self, tool: str) -> bool:
        """Whether a call of this tool is the same one that opened this scope. That is so at most once."""
        same = self.wraps_function and self.tool == tool
        self.wraps_function &= not same
        return same


@dataclass(eq=False, slots=True, weakref_slot=True)
class Conversation:
    """One agent's exchange with a model. The engine judges it as a branch."""

    session: LocalSession
    scope: Scope | None
    agent_path: tuple[str, ...]
    id: str = field(default_factory=new_id)
    run: str = ""
    continued: bool = False
    prompt: int = 0
    refusals: int = 0
    # How many of its runs were refused, one straight after the other.
    stops: int = 0
    requests: int = 0
    # Whether a request is on its way, and whether the gate's last word was no.
    is_asking: bool = False
    is_refused: bool = False
    admitted_run: str = ""
    # The last reply: its span, its time, the tools that it asked for, and those that have run with spans.
    reply_span: SpanContext | None = None
    replied_ns: int = 0
    awaited: Counter[str] = field(default_factory=Counter)
    ran: Counter[str] = field(default_factory=Counter)
    asked: Sequence[ToolCall] = ()
    # The last request, to tell a retry from a new step. Holding its newest message keeps that one's `id()`.
    history: History | None = None
    system: int | None = None
    answered: Links = ()
    newest: object = None
    # Set where it began in a thread or a child that works in its starter's scope.
    loan: Loan | None = None
    # Its share of the session's news, and how much had come from others when its lap of a graph began.
    news: int = 0
    news_elsewhere: int = 0
    asks_again: bool = False
    # What it has reported of its progress, and how often that was real. What it is about to be stopped for.
    gains: Gains | None = None
    advances: int = 0
    danger: Danger | None = None
    # The node of a graph that it was last handed to.
    holder: str = ""
    # The conversation whose plain tool began this one, and the functions at work at its last request.
    above: "Conversation | None" = None
    levels_down: int = 0
    functions: Counter[str] = field(default_factory=Counter)
    # The words of its last reply, and its last request if that was all in one message.
    said: str = ""
    scratchpad: Scratchpad | None = None

    @property
    def user(self) -> str:
        return self.scope.user if self.scope else ""

    @property
    def depth(self) -> int:
        return (self.scope.depth if self.scope else 0) + self.levels_down

    @property
    def callers(self) -> tuple[str, ...]:
        return self.scope.callers if self.scope else ()

    def subject(self, process: Subject) -> Subject:
        service, resource, token = process.service, process.resource, process.token
        return Subject(
            self.session.id, self.run, self.agent_path, service, self.user, resource, self.callers, token
        )

    def is_running_tools(self) -> bool:
        # A copy, since the caller may not hold the lock.
        return not self.refusals and any(count > 0 for count in list(self.awaited.values()))

    def note_running(self, tool: str, call_id: str) -> None:
        asked = [call.id for call in self.asked if call.name == tool][self.ran[tool] :]
        self.session.note_traced(call_id or (asked[0] if asked else ""))
        self.awaited[tool] -= 1
        self.ran[tool] += 1

    def note_paused(self, tool: str, call_id: str) -> None:
        self.session.traced_calls.pop(call_id, None)
        self.awaited[tool] += 1
        self.ran[tool] = max(self.ran[tool] - 1, 0)

    def note_news(self, amount: int) -> None:
        self.news += amount
        self.session.news += amount

    def join_run(self, run: str) -> None:
        if run != self.run:
            self.run, self.refusals = run, 0
            self.gains = self.danger = None


@contextmanager
def within(scope: Scope | None) -> Iterator[None]:
    outer, latest = current_scope.get(), latest_conversation.get()
    current_scope.set(scope)
    is_here = True
    try:
        yield
    except GeneratorExit as error:
        is_here = not is_left_elsewhere(scope, error)
        raise
    finally:
        if is_here:
            # Not `reset`, which raises where a framework leaves the block in another context.
            current_scope.set(outer)
            latest_conversation.set(latest)
