"""This process's sessions, the conversations in them, and how a request finds its own."""

import secrets
import time
from collections import Counter, deque
from contextvars import ContextVar
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from opentelemetry.trace import SpanContext

from loopstop_detection.continuations import Continuations
from loopstop_detection.findings import Finding
from loopstop_detection.messages import History, Links, Message, Turn
from loopstop_detection.orders import Subject
from loopstop_detection.policy import Policy
from loopstop_detection.recent import Recent
from loopstop_detection.runs import Prompts
from loopstop_detection.session import Session
from loopstop_detection.text import digest

MAX_IDLE = 1024
_RUNS = 64


def new_id() -> str:
    return secrets.token_hex(8)


class LocalSession:
    """The part of a session that runs in this process."""

    def __init__(self, session_id: str, policy: Policy) -> None:
        self.id = session_id
        self.engine = Session(policy)
        self.prompts = Prompts(policy.pacing.seconds)
        self.stream = new_id()
        self.sequence = 0
        self.run = ""
        self.active_ns = 0
        # By run. This is the latch: a run that is in here is refused from now on.
        self.kills: Recent[str, Finding] = Recent(_RUNS)
        # The findings and stops that have been told, so that each is told once.
        self.told: Recent[str, None] = Recent(_RUNS)
        self.last_refusal = ""


@dataclass(eq=False)
class Scope:
    """What a `session()` block or a running tool says about the work inside it."""

    session_id: str
    user: str
    agent_path: tuple[str, ...]
    # The run that this work is part of. If empty, its prompts start runs.
    run: str
    parent: SpanContext | None
    # Whether a `session()` block is there to turn an Unwind back into AgentKilled.
    in_block: bool
    conversations: deque["Conversation"] = field(default_factory=lambda: deque(maxlen=64))


@dataclass(eq=False)
class Conversation:
    """One agent's exchange with a model. The engine judges it as a branch."""

    session: LocalSession
    scope: Scope | None
    agent_path: tuple[str, ...]
    id: str = field(default_factory=new_id)
    run: str = ""
    refusals: int = 0
    requests: int = 0
    # The last reply: its span, its time, the tools that it asked for, and those that have run with spans.
    reply_span: SpanContext | None = None
    replied_ns: int = 0
    awaited: Counter[str] = field(default_factory=Counter)
    ran: Counter[str] = field(default_factory=Counter)
    # The links of the last request, which tell a retry from a new step.
    answered: Links = ()

    @property
    def user(self) -> str:
        return self.scope.user if self.scope else ""

    def subject(self, service: str) -> Subject:
        return Subject(self.session.id, self.run, self.agent_path, service, self.user)

    def join_run(self, run: str) -> None:
        if run != self.run:
            self.run, self.refusals = run, 0


current_scope: ContextVar[Scope | None] = ContextVar("loopstop_scope", default=None)
_latest: ContextVar[Conversation | None] = ContextVar("loopstop_conversation", default=None)


class Conversations:
    """The caller holds the runtime's lock."""

    def __init__(self, policy: Policy, service: str) -> None:
        self._policy = policy
        self._service = service
        self._sessions: WeakValueDictionary[str, LocalSession] = WeakValueDictionary()
        self._named: Recent[str, LocalSession] = Recent(MAX_IDLE)
        self._open_ends: Continuations[Conversation] = Continuations(MAX_IDLE)

    def holds(self, session_id: str) -> bool:
        return session_id in self._sessions

    def begin(self, scope: Scope | None) -> Conversation:
        session_id = scope.session_id if scope else secrets.token_hex(16)
        session = self._sessions.get(session_id) or LocalSession(session_id, self._policy)
        self._sessions[session_id] = session
        if scope:
            self._named[session_id] = session
        conversation = Conversation(session, scope, scope.agent_path if scope else (self._service,))
        conversation.run = (scope.run if scope else "") or session.run
        return conversation

    def for_request(self, turn: Turn) -> Conversation:
        """The conversation that this request goes on with, or a new one."""
        scope = current_scope.get()
        links = (_retry(turn.history), *turn.continues, *([_after(turn.earlier)] if turn.last_reply else []))
        conversation = self._open_ends.claim(_within(scope, links)) or self.begin(scope)
        conversation.scope = scope
        if not conversation.run:
            conversation.run = conversation.session.run = new_id()
            if turn.prompt:
                conversation.session.prompts.starts_run(turn.prompt, 0)
                conversation.session.active_ns = time.time_ns()
        if scope and conversation not in scope.conversations:
            scope.conversations.append(conversation)
        _latest.set(conversation)
        return conversation

    def choose_run(self, conversation: Conversation, prompt: str | None, idle_ns: int) -> None:
        scope, session = conversation.scope, conversation.session
        if scope and scope.run:
            conversation.join_run(scope.run)
        # An agent that feeds its errors back to the model must not be revived by the news of its own kill.
        elif prompt and not (session.last_refusal and session.last_refusal in prompt):
            if session.prompts.starts_run(prompt, idle_ns) or not session.run:
                session.run = new_id()
            conversation.join_run(session.run)

    def leave_answered(self, conversation: Conversation, turn: Turn, reply: Message | None) -> int:
        """Leave a conversation for its next request to find. Returns a ticket for `withdraw`."""
        # The last link serves where the reply is not known yet, or is sent back changed.
        links = (*(turn.history.links(reply) if reply else ()), _after(turn.history))
        return self._open_ends.offer(_within(conversation.scope, links), conversation)

    def leave_unanswered(self, conversation: Conversation, turn: Turn) -> None:
        self._open_ends.offer(
            _within(conversation.scope, (_retry(turn.history), *turn.continues)), conversation
        )

    def withdraw(self, ticket: int) -> bool:
        return self._open_ends.withdraw(ticket) is not None

    def in_scope(self) -> Conversation | None:
        return self.here() if current_scope.get() else None

    def here(self, tool: str | None = None) -> Conversation | None:
        """The conversation that the calling code is working for, if that can be told."""
        scope, latest = current_scope.get(), _latest.get()
        candidates = [*(scope.conversations if scope else ()), *([latest] if latest else [])]
        # After a fork or a second `init()`, the context still holds conversations of the runtime before.
        candidates = [
            c for c in candidates if c.scope is scope and self._sessions.get(c.session.id) is c.session
        ]
        if tool and (asking := [c for c in candidates if c.awaited[tool] > 0]):
            return asking[-1]
        if scope is None:
            # A worker thread goes from job to job, so a tool that no model asked for belongs to none of them.
            return candidates[-1] if candidates and not tool else None
        if not candidates:
            candidates.append(self.begin(scope))
            candidates[0].run = scope.run or new_id()
            scope.conversations.append(candidates[0])
        return candidates[-1]


def _retry(history: History) -> int:
    return digest("retry", str(history.whole))


def _after(history: History) -> int:
    return digest("after", str(history.whole))


def _within(scope: Scope | None, links: Links) -> Links:
    salt = digest(scope.session_id, *scope.agent_path[-1:]) if scope else 0
    return tuple(link ^ salt for link in links)
