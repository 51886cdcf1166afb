"""Which run a prompt belongs to. A killed run must not slip back in as a new one."""

import math
import sys

from loopstop._internal.plain_tools import asker_here
from loopstop._internal.work import Conversation, LocalSession, new_id
from loopstop_detection.text import digest

_STOPS_BEFORE_A_PAUSE = 2


class Runs:
    """The caller holds the runtime's lock."""

    def __init__(self) -> None:
        # Counts the times that `init()` was called again.
        self.fresh_starts = 0

    def start(self, conversation: Conversation, prompt: str | None, idle_ns: int) -> None:
        """At an entry point. With no prompt the agent is resumed, which is a new run only after a pause."""
        session = conversation.session
        if prompt is None and self._has_paused(session, idle_ns):
            session.run = ""
        self.choose(conversation, prompt, idle_ns, aside=False)
        session.run = session.run or conversation.run
        conversation.join_run(session.run)

    def _has_paused(self, session: LocalSession, idle_ns: int) -> bool:
        """Running a notebook's cell, or `init()`, again is a person's doing, as a pause is."""
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        before, session.era = session.era, (self.fresh_starts, getattr(shell, "execution_count", None))
        return idle_ns >= session.prompts.pause_ns or before != session.era

    def choose(self, conversation: Conversation, prompt: str | None, idle_ns: int, aside: bool) -> None:
        scope, session = conversation.scope, conversation.session
        if scope and scope.run:
            conversation.join_run(scope.run)
            return
        if not prompt or (conversation.above and conversation.above is asker_here()):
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


def _is_comeback(conversation: Conversation, prompt: str) -> bool:
    """Whether this is an error handler that tells the model of the kill, and not a new task."""
    signs = ("AgentKilled", "Loopstop", conversation.session.last_refusal[-40:])
    return conversation.stops >= _STOPS_BEFORE_A_PAUSE or any(sign in prompt for sign in signs)
