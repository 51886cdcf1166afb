"""What a request is changed to on its way out: tool output sanitised, and a warning added.

The engine has read the request as the host made it, and the host's own objects are never touched. So neither
change can look like progress or a new prompt, or come between a conversation and its next request.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from loopstop._internal.formats import Body, Format, objects
from loopstop._internal.model_call import ModelCall
from loopstop_detection import guards
from loopstop_detection.instructions import WORDINGS
from loopstop_detection.messages import Message, ToolResult
from loopstop_detection.sanitiser import Sanitiser

# How agents that do without tool messages give a result to the model.
_OBSERVATION = re.compile(r"^Observations?:", re.MULTILINE)


def rewritten(call: ModelCall, wire: Format, content: bytes) -> Body | None:
    """The body to send in place of this one, if it is to change."""
    settings, conversation = call.runtime.settings, call.conversation
    agent = conversation.agent_path[-1]
    switches = settings.policy.guards_in_use
    if settings.observes(agent) or not ("sanitise" in switches or conversation.danger):
        return None
    # Not orjson, which would round a long integer.
    body = json.loads(content)
    changed = "sanitise" in switches and _sanitise(call, wire, body)
    own = settings.policy.rules(settings.service, agent).guards
    if conversation.danger and own.warn_model:
        warning = WORDINGS[own.language].warnings[conversation.danger]
        if wire.add_words(body, warning):
            changed = call.notes[guards.WARNED] = True
    return body if changed else None


def _sanitise(call: ModelCall, wire: Format, body: Body) -> bool:
    settings, agent = call.runtime.settings, call.conversation.agent_path[-1]

    def clean(tool: str, holder: Body, key: str, only_observed: bool = False) -> int:
        rules = settings.policy.rules(settings.service, agent, tool)
        if not rules.guards.sanitise or rules.mode == "observe":
            return 0
        sanitiser = Sanitiser(rules.detectors.hint.phrases)
        for owner, at in _texts(holder, key):
            if not only_observed:
                owner[at] = sanitiser.text(owner[at])
            elif found := _OBSERVATION.search(owner[at]):
                owner[at] = owner[at][: found.end()] + sanitiser.text(owner[at][found.end() :])
        return sanitiser.removed

    # History is resent, and only what this request brings for the first time goes on record.
    news, removed, recorded = {id(result) for _, result in call.answers}, 0, 0
    for (tool, result), place in zip(_results(call.request.messages), wire.tool_outputs(body), strict=True):
        removed += (number := clean(tool, *place))
        recorded += number * (id(result) in news)
    messages = _after_the_task(body)
    for message in messages:
        removed += (number := clean("", message, "content", only_observed=True))
        recorded += number * (message is messages[-1])
    if recorded:
        call.notes[guards.SANITISED] = recorded
    return removed > 0


def _results(messages: Sequence[Message]) -> Iterator[tuple[str, ToolResult]]:
    """Each result with its tool's name. Local models use one id again, so the latest call has it."""
    tools: dict[str, str] = {}
    for message in messages:
        tools |= {call.id: call.name for call in message.calls}
        yield from ((tools.get(result.call_id, ""), result) for result in message.results)


def _after_the_task(body: Body) -> list[Body]:
    """What was said from the first reply on, by the user or the model."""
    messages = objects(body.get("messages") or body.get("input"))
    roles = [one.get("role") for one in messages]
    start = roles.index("assistant") if "assistant" in roles else len(roles)
    return [one for one in messages[start:] if one.get("role") in ("user", "assistant")]


def _texts(holder: Any, key: str) -> Iterator[tuple[Body, str]]:
    """Where the text is in some content, which may be a list of parts."""
    content = holder.get(key)
    if isinstance(content, str):
        yield holder, key
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and part.get("type") != "tool_result":
            for inner in ("text", "content", "stdout", "stderr"):
                yield from _texts(part, inner)
