"""Holding a tool call that no model asked for to the budgets, before it runs.

A model's reply tells the engine what is coming. Without one, the call itself has to.
"""

import time

from loopstop._internal.runtime import Runtime
from loopstop._internal.work import Conversation
from loopstop_detection import guards
from loopstop_detection.stamps import Stamp
from loopstop_detection.step import Kind, Step, handoff_target


def account_of(runtime: Runtime, conversation: Conversation, tool: str) -> tuple[str, str]:
    return conversation.run, runtime.settings.policy.ledger(conversation.agent_path[-1], tool)


def propose(runtime: Runtime, conversation: Conversation, tool: str) -> bool:
    """Whether the call is within its budgets. The caller holds the lock.

    One that is not goes on record, so that every engine makes the finding that the gate then acts on.
    """
    settings, session, agent = runtime.settings, conversation.session, conversation.agent_path[-1]
    rules = settings.policy.rules(settings.service, agent, tool)
    enforced = not settings.observe and rules.mode == "enforce" and rules.budgets.action == "kill"
    if (
        not enforced
        or conversation.awaited[tool] > 0
        or handoff_target(tool)
        or runtime.gate.spares(conversation)
    ):
        return True
    calls, now = session.under_way[account_of(runtime, conversation, tool)] + 1, time.time_ns()
    step = Step("", "", "", now, now, Kind.UNRUN, service=settings.service, agent=agent, tool=tool)
    step.stamp = Stamp(conversation.run, conversation.id, conversation.agent_path, "", 0, conversation.depth)
    step.guarded = guards.Guarded(proposed=calls)
    if session.engine.has_room(step):
        return True
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool, guards.PROPOSED: calls}
    runtime.journal.note(conversation, f"execute_tool {tool}", attributes)
    return False
