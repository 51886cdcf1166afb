"""Finding the conversation that asked for a tool call, by the call's id.

A framework may run the tool in another context than the request, or in a later call, after an approval.
"""

from typing import TYPE_CHECKING

from loopstop._internal.belonging import current_scope
from loopstop_detection.recent import Recent

if TYPE_CHECKING:
    from loopstop._internal.work import Conversation, Scope

# Local models give every call the same id.
_NAMESAKES = 4


class Askers:
    """The caller holds the runtime's lock."""

    def __init__(self, limit: int) -> None:
        self._by_call: Recent[tuple[str, ...], tuple[Conversation, ...]] = Recent(limit)

    def note(self, conversation: "Conversation") -> None:
        for call in conversation.asked:
            if call.id:
                key = _key(conversation.scope, call.name, call.id)
                self._by_call[key] = (*self._by_call.get(key, ()), conversation)[-_NAMESAKES:]

    def of(self, tool: str, call_id: str) -> "Conversation | None":
        """The one conversation that waits for this call. If its own scope has ended, it joins this one."""
        scope = current_scope.get()
        waiting = {
            asker
            for asker in self._by_call.get(_key(scope, tool, call_id), ())
            if asker.awaited[tool] > 0 and any(call.id == call_id for call in asker.asked)
        }
        if len(waiting) != 1:
            return None
        (asker,) = waiting
        if scope and asker.scope is not scope:
            if asker.scope and asker.scope.is_at_work():
                return None
            asker.scope = scope
            asker.join_run(scope.run or asker.run)
            scope.add(asker)
        return asker


def _key(scope: "Scope | None", tool: str, call_id: str) -> tuple[str, ...]:
    return (scope.session_id if scope else "", tool, call_id)
