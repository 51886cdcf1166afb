"""Turning a reported state or score into one number, which is all of it that leaves the process."""

from functools import partial

from loopstop._internal.belonging import current_scope
from loopstop._internal.runtime import Runtime
from loopstop._internal.work import Conversation
from loopstop_detection import guards
from loopstop_detection.gains import Gains, State


def report(runtime: Runtime, state: object, score: float | None) -> None:
    states = [] if state is None else [State.of(state)]
    scope = current_scope.get()
    if scope and scope.running and not scope.tool_is_over:
        # A tool may report as it goes. Its last word counts, and it is not stopped halfway.
        scope.running.at_end = partial(_note, runtime, scope.running.conversation, scope.tool, states, score)
        return
    runtime.gate.await_orders()
    with runtime.lock:
        conversation = runtime.conversations.here()
    if conversation:
        # A run that is stopped stays stopped, whatever it says now.
        runtime.gate.check(conversation)
        _note(runtime, conversation, "", states, score)
        runtime.gate.check(conversation)


def _note(
    runtime: Runtime, conversation: Conversation, tool: str, states: list[State | None], score: float | None
) -> None:
    settings = runtime.settings
    rules = settings.policy.rules(settings.service, conversation.agent_path[-1])
    threshold = rules.detectors.low_progress.under
    with runtime.lock:
        gains = conversation.gains = conversation.gains or Gains()
        gain = gains.add(states, score, threshold)
        conversation.advances += gain >= threshold
        of_tool = settings.policy.rules(settings.service, conversation.agent_path[-1], tool)
        if gain >= threshold or not (tool and (of_tool.polls or of_tool.exempt)):
            runtime.journal.note(conversation, guards.PROGRESS, {guards.PROGRESS: float(gain)})
