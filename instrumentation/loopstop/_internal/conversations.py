"""This process's sessions, the conversations in them, and how a request finds its own."""

import math
import secrets
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from opentelemetry.trace import SpanContext

from loopstop._internal.askers import Askers
from loopstop._internal.belonging import Loan, latest_conversation, leave_lapsed_loan, use_loan
from loopstop._internal.belonging import current_scope as current_scope
from loopstop._internal.errors import AgentKilled
from loopstop._internal.exchange import Request
from loopstop._internal.laps import Course, visit_in
from loopstop_detection.continuations import Continuations
from loopstop_detection.findings import Finding
from loopstop_detection.gains import Gains
from loopstop_detection.lookout import Danger, Lookout
from loopstop_detection.messages import History, Links, Message, ToolCall, Turn
from loopstop_detection.orders import Subject
from loopstop_detection.policy import Policy
from loopstop_detection.recent import Recent
from loopstop_detection.runs import Prompts
from loopstop_detection.session import Session
from loopstop_detection.text import digest

if TYPE_CHECKING:
    from loopstop._internal.tool_call import RunningTool

MAX_IDLE = 1024
# A delegation cycle would grow the path, and the header that carries it, without end.
LONGEST_PATH = 16
_RUNS = 64
_CALLS = 256
_CONVERSATIONS = 1024
_STOPS_BEFORE_A_PAUSE = 2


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
        self.prompts = Prompts(policy.pacing.seconds)
        self.stream = new_id()
        self.sequence = 0
        self.run = ""
        self.active_ns = 0
        # These are the latch: a run that is in here, or any run of a spent session, is refused from now on.
        self._kills: Recent[str, Finding] = Recent(_RUNS)
        self._spent: Finding | None = None
        # The findings and stops that have been told, so that each is told once.
        self.told: Recent[str, None] = Recent(_RUNS)
        self.last_refusal = ""
        # By the digest of their prompts, so that a job cannot slip past its kill by starting over.
        self.refused_runs: Recent[int, str] = Recent(_RUNS)
        self.traced_calls: Recent[str, None] = Recent(_CALLS)
        self.era: object = None
        self.news = 0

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


@dataclass(eq=False)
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

    @property
    def user(self) -> str:
        return self.scope.user if self.scope else ""

    @property
    def depth(self) -> int:
        return self.scope.depth if self.scope else 0

    def subject(self, service: str) -> Subject:
        return Subject(self.session.id, self.run, self.agent_path, service, self.user)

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
    try:
        yield
    finally:
        # Not `reset`, which raises where a framework leaves the block in another context.
        current_scope.set(outer)
        latest_conversation.set(latest)


class Conversations:
    """The caller holds the runtime's lock."""

    def __init__(self, policy: Policy, service: str) -> None:
        self._policy = policy
        self._service = service
        self._sessions: WeakValueDictionary[str, LocalSession] = WeakValueDictionary()
        self._named: Recent[str, LocalSession] = Recent(MAX_IDLE)
        self._open_ends: Continuations[Conversation] = Continuations(MAX_IDLE)
        self._kept_replies: Recent[str, Message] = Recent(MAX_IDLE)
        self.askers = Askers(MAX_IDLE)
        # Counts the times that `init()` was called again.
        self.fresh_starts = 0

    def holds(self, session_id: str) -> bool:
        return session_id in self._sessions

    def begin(self, scope: Scope | None) -> Conversation:
        session_id = scope.session_id if scope else secrets.token_hex(16)
        session = self._sessions.get(session_id) or LocalSession(session_id, self._policy)
        self._sessions[session_id] = session
        if scope:
            self._named[session_id] = session
        conversation = Conversation(session, scope, scope.agent_path if scope else (self._service,))
        conversation.run = (scope.run if scope else "") or new_id()
        return conversation

    def restart_streams(self) -> None:
        """After a fork, parent and child must not number their spans alike."""
        for session in list(self._sessions.values()):
            session.stream, session.sequence = new_id(), 0

    def keep_reply(self, names: Sequence[str], reply: Message) -> None:
        for name in names:
            self._kept_replies[name] = reply

    def with_kept_reply(self, follows: str, messages: Sequence[Message]) -> Sequence[Message]:
        """A request that leaves its history to the provider, with the reply that it answers put back."""
        reply = self._kept_replies.get(follows)
        if reply is None or any(message.role == "assistant" for message in messages):
            return messages
        system = sum(message.role == "system" for message in messages[:1])
        return [*messages[:system], reply, *messages[system:]]

    def continued_by(self, turn: Turn, request: Request) -> Conversation | None:
        """The conversation that a request would go on with. It is left for that request to claim."""
        return self._open_ends.peek(_within(current_scope.get(), _links(turn, request)))

    def for_request(self, turn: Turn, request: Request) -> Conversation:
        """The conversation that this request goes on with, or a new one."""
        scope = current_scope.get()
        visit = visit_in(scope)
        conversation = self._open_ends.claim(_within(scope, _links(turn, request)))
        if conversation is None and leave_lapsed_loan():
            return self.for_request(turn, request)
        if conversation is None and scope and scope.one_conversation and scope.conversations:
            # With no history and other instructions, it is a check or a summary on the side.
            main = scope.conversations[0]
            if turn.last_reply or not main.requests or turn.system == main.system:
                conversation, main.system = main, turn.system
        if conversation is None:
            conversation = self.begin(scope)
            conversation.loan = use_loan()
            if turn.answers and not (scope and scope.run):
                conversation.run = conversation.session.run or conversation.run
            if visit:
                visit.begin(conversation, request.messages)
        else:
            conversation.continued |= turn.history != conversation.history
            conversation.asks_again = False
            if visit and not conversation.requests:
                visit.begin(conversation, request.messages)
            elif visit:
                visit.go_on(conversation, with_results=bool(turn.answers))
        conversation.scope, conversation.newest = scope, request.newest
        conversation.agent_path = scope.agent_path if scope else conversation.agent_path
        if scope and conversation not in scope.conversations:
            scope.add(conversation)
        latest_conversation.set(conversation)
        return conversation

    def start_run(self, conversation: Conversation, prompt: str | None, idle_ns: int) -> None:
        """At an entry point. With no prompt the agent is resumed, which is a new run only after a pause."""
        session = conversation.session
        if prompt is None and self._has_paused(session, idle_ns):
            session.run = ""
        self.choose_run(conversation, prompt, idle_ns, aside=False)
        session.run = session.run or conversation.run
        conversation.join_run(session.run)

    def _has_paused(self, session: LocalSession, idle_ns: int) -> bool:
        """Running a notebook's cell, or `init()`, again is a person's doing, as a pause is."""
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        before, session.era = session.era, (self.fresh_starts, getattr(shell, "execution_count", None))
        return idle_ns >= session.prompts.pause_ns or before != session.era

    def choose_run(self, conversation: Conversation, prompt: str | None, idle_ns: int, aside: bool) -> None:
        scope, session = conversation.scope, conversation.session
        if scope and scope.run:
            conversation.join_run(scope.run)
            return
        if not prompt:
            return
        if self._has_paused(session, idle_ns):
            idle_ns = max(idle_ns, math.ceil(session.prompts.pause_ns))
            session.refused_runs.clear()
            conversation.stops = 0
        elif conversation.refusals and _is_comeback(conversation, prompt):
            return
        starts = session.prompts.starts_run(prompt, idle_ns, aside)
        if starts or not aside:
            conversation.prompt = digest(prompt)
            refused = session.refused_runs.get(conversation.prompt)
            session.run = refused or (new_id() if starts else session.run)
            conversation.join_run(session.run)

    def leave_answered(
        self, conversation: Conversation, turn: Turn, reply: Message | None, names: Sequence[str] = ()
    ) -> int:
        """Leave a conversation for its next request to find. Returns a ticket for `withdraw`."""
        links = turn.history.links(reply) if reply else ()
        links += tuple(digest("follows", name) for name in names)
        if turn.newest:
            # For where the reply is not known yet, or is sent back changed or not at all.
            links += (_after(turn.history),)
        return self._open_ends.offer(_within(conversation.scope, links), conversation)

    def leave_unanswered(self, conversation: Conversation, turn: Turn) -> None:
        links: Links = (_retry(turn.history, conversation.newest),)
        # A reply that it was not seen to get may be a greeting, which strangers' requests hold too.
        if conversation.continued:
            links += (*turn.continues, _after(turn.history))
        self._open_ends.offer(_within(conversation.scope, links), conversation)

    def withdraw(self, ticket: int) -> bool:
        return self._open_ends.withdraw(ticket) is not None

    def here(self, tool: str | None = None, begin: bool = True) -> Conversation | None:
        """The conversation that the calling code is working for, if that can be told."""
        leave_lapsed_loan()
        scope, latest = current_scope.get(), latest_conversation.get()
        candidates = [*(scope.conversations if scope else ()), *([latest] if latest else [])]
        # After a second `init()`, the context still holds conversations of the runtime before.
        candidates = [
            c for c in candidates if c.scope is scope and self._sessions.get(c.session.id) is c.session
        ]
        if asking := [c for c in candidates if (c.awaited[tool] > 0 if tool else +c.awaited)]:
            return asking[-1]
        if scope is None:
            # A worker thread goes from job to job, so a tool that no model asked for belongs to none of them.
            return candidates[-1] if candidates and not tool else None
        if tool and (visit := visit_in(scope)):
            if visit.latest is None:
                scope.add(begun := self.begin(scope))
                visit.begin(begun)
            return visit.latest
        # What no model asked for, after a conversation has ended in a kill, is the start of something else.
        if not candidates or (candidates[-1].requests and candidates[-1].refusals):
            if not begin:
                return None
            candidates.append(self.begin(scope))
            scope.add(candidates[-1])
            latest_conversation.set(candidates[-1])
        return candidates[-1]


def _is_comeback(conversation: Conversation, prompt: str) -> bool:
    """Whether this is an error handler that tells the model of the kill, and not a new task."""
    signs = ("AgentKilled", "Loopstop", conversation.session.last_refusal[-40:])
    return conversation.stops >= _STOPS_BEFORE_A_PAUSE or any(sign in prompt for sign in signs)


def _links(turn: Turn, request: Request) -> Links:
    return (
        *([] if request.newest is None else [_retry(turn.history, request.newest)]),
        *([digest("follows", request.follows)] if request.follows else []),
        *turn.continues,
        *([_after(turn.earlier)] if turn.last_reply else []),
        _after(turn.shorter),
    )


def _retry(history: History, newest: object) -> int:
    # Two users may send the same words, but only a retry sends the same object.
    return digest("retry", str(history.whole), str(id(newest)))


def _after(history: History) -> int:
    return digest("after", str(history.whole))


def _within(scope: Scope | None, links: Links) -> Links:
    salt = digest(scope.session_id, *scope.agent_path[-1:]) if scope else 0
    return tuple(link ^ salt for link in links)
