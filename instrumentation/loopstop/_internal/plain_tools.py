"""Noticing that the caller is inside a tool with no decorator: a function of that name is on its stack."""

import sys
from collections import Counter
from types import FrameType

from loopstop._internal.belonging import current_scope, latest_conversation
from loopstop._internal.work import Conversation

# Their `parse` or `run` is nobody's tool.
_MACHINERY = ("anthropic", "asyncio", "concurrent", "contextlib", "loopstop", "openai", "threading")


def functions_at_work() -> Counter[str]:
    names: Counter[str] = Counter()
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _MACHINERY:
            names[frame.f_code.co_name] += 1
        frame = frame.f_back
    return names


def asker_here() -> Conversation | None:
    """The conversation whose tool is running here. Work that begins now is its sub-agent."""
    conversation, scope, now = latest_conversation.get(), current_scope.get(), None
    while conversation and conversation.scope is scope:
        now = now or (functions_at_work() if conversation.asked else None)
        # More than at its request, since a function may well have the name of the tool that it offers.
        if now and any(now[call.name] > conversation.functions[call.name] for call in conversation.asked):
            return conversation
        conversation = conversation.above
    return None
