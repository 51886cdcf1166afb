"""How a request, or a tool, finds the conversation that it belongs to."""

import secrets
from collections.abc import Sequence
from weakref import WeakValueDictionary

from loopstop._internal.askers import Askers
from loopstop._internal.belonging import current_scope, latest_conversation, leave_lapsed_loan, use_loan
from loopstop._internal.exchange import Request
from loopstop._internal.laps import visit_in
from loopstop._internal.plain_tools import asker_here
from loopstop._internal.work import Conversation, LocalSession, Scope, new_id
from loopstop_detection.continuations import Continuations
from loopstop_detection.messages import History, Links, Message, Turn
from loopstop_detection.policy import Policy
from loopstop_detection.recent import Recent
from loopstop_detection.text import digest

MAX_IDLE = 1024
# A session that makes no request while so many others begin is packed until its next step.
_BEGUN_MEANWHILE = 32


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
        self._begun = 0
        # By session: how many had begun at its last request.
        self._unpacked: Recent[str, int] = Recent(MAX_IDLE)

    def follow(self, policy: Policy) -> None:
        self._policy = policy
        for session in list(self._sessions.values()):
            session.follow(policy)

    def holds(self, session_id: str) -> bool:
        return session_id in self._sessions

    def begin(self, scope: Scope | None) -> Conversation:
        session_id = scope.session_id if scope else secrets.token_hex(16)
        if (session := self._sessions.get(session_id)) is None:
            session = self._sessions[session_id] = LocalSession(session_id, self._policy)
            self._pack_the_idle()
        self._unpacked[session_id] = self._begun
        if scope:
            self._named[session_id] = session
        conversation = Conversation(session, scope, scope.agent_path if scope else (self._service,))
        conversation.run = (scope.run if scope else "") or new_id()
        return conversation

    def _pack_the_idle(self) -> None:
        self._begun += 1
        while self._unpacked and next(iter(self._unpacked.values())) < self._begun - _BEGUN_MEANWHILE:
            if idle := self._sessions.get(self._unpacked.popitem(last=False)[0]):
                idle.engine.pack()

    def asker(self) -> Conversation | None:
        return self._own(asker_here())

    def _own(self, found: Conversation | None) -> Conversation | None:
        """After a second `init()`, the context still holds conversations of the runtime before."""
        return found if found and self._sessions.get(found.session.id) is found.session else None

    def _begin_under(self, asker: Conversation | None, scope: Scope | None) -> Conversation:
        if asker is None:
            return self.begin(scope)
        return Conversation(
            asker.session,
            scope,
            asker.agent_path,
            run=asker.run,
            above=asker,
            levels_down=asker.levels_down + 1,
        )

    def restart_streams(self) -> None:
        """After a fork, parent and child must not number their spans alike, or claim each other's calls."""
        for session in list(self._sessions.values()):
            session.stream, session.sequence = new_id(), 0
            session.calls.clear()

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

    def for_request(self, turn: Turn, request: Request, known: Conversation | None = None) -> Conversation:
        """The conversation that this request goes on with, or a new one."""
        scope = current_scope.get()
        visit = visit_in(scope)
        conversation = self._open_ends.claim(_within(scope, _links(turn, request))) or self._own(known)
        if conversation is None and leave_lapsed_loan():
            return self.for_request(turn, request)
        if conversation is None and scope and scope.one_conversation and scope.conversations:
            # With no history and other instructions, it is a check or a summary on the side.
            main = scope.conversations[0]
            if turn.last_reply or not main.requests or turn.system == main.system:
                conversation, main.system = main, turn.system
        if conversation is None:
            conversation = self._begin_under(self.asker(), scope)
            conversation.loan = use_loan()
            if turn.answers and not (scope and scope.run) and not conversation.above:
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
        self._unpacked[conversation.session.id] = self._begun
        conversation.scope, conversation.newest = scope, request.newest
        conversation.agent_path = scope.agent_path if scope else conversation.agent_path
        if scope and conversation not in scope.conversations:
            scope.add(conversation)
        latest_conversation.set(conversation)
        return conversation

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
        if scope is None and latest and latest.above and not latest.is_running_tools():
            candidates = [self.asker() or latest.above]
        candidates = [c for c in candidates if c.scope is scope and self._own(c)]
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
