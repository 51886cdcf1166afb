"""A span for hash-only mode. It is built from nothing, so what is not named here cannot leave."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

from loopstop._internal.signing import sign
from loopstop_detection import guards, stamps
from loopstop_detection.findings import Stop
from loopstop_detection.messages import Message, Turn
from loopstop_detection.span import Attributes
from loopstop_detection.step import Kind, Step
from loopstop_detection.text import canonical, is_placeholder, parse_json

# What orders, policies and prices go by. These leave as they are, in every mode.
NAMES = frozenset(
    {stamps.SESSION, stamps.USER, stamps.AGENT, stamps.AGENT_PATH, stamps.DEPTH}
    | {stamps.RUN, stamps.BRANCH, stamps.STREAM, stamps.SEQUENCE}
    | {"gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model", "gen_ai.response.model"}
    | {"gen_ai.tool.name", "gen_ai.transfer.target.name"}
    | set(guards.KEYS)
)
_IDENTIFIER = re.compile(r"[\w.]{1,100}")


def hashed(attributes: Attributes, step: Step) -> tuple[str, dict[str, Any]]:
    """The span's name and attributes."""
    kept = {key: value for key, value in attributes.items() if key in NAMES}
    if _IDENTIFIER.fullmatch(str(attributes.get("error.type", ""))):
        kept["error.type"] = attributes["error.type"]
    kept[stamps.STATE] = _signed(step.state or None)
    name = "span"
    if step.kind is Kind.MODEL:
        name, kept = f"chat {step.model}", {**_model_call(step), **kept}
    elif step.tool:
        # Otherwise it was taken from the span's name, which may say anything.
        is_name = "gen_ai.tool.name" in kept or _IDENTIFIER.fullmatch(step.tool)
        tool = step.tool if is_name else _signed(step.tool)
        name, kept = f"execute_tool {tool}", {**_tool_call(step), **kept, "gen_ai.tool.name": tool}
    elif step.kind is Kind.AGENT:
        name = f"invoke_agent {step.agent}"
    elif step.finding:
        # A finding's sentence may quote what it was found in.
        message = f"the agent's own {step.finding.detector} detector found this, in content that it withholds"
        name = stamps.FINDING
        kept[name] = step.finding.model_copy(update={"message": message}).model_dump_json()
    elif step.stop:
        name = stamps.STOP
        kept[name] = step.stop.model_copy(update={"reason": _cause(step.stop)}).model_dump_json()
    return name, {key: value for key, value in kept.items() if value is not None}


def _cause(stop: Stop) -> str:
    if stop.order:
        return f"by order {stop.order}"
    return f"by finding {stop.finding}" if stop.finding else "for a reason that the agent withholds"


def _tool_call(step: Step) -> dict[str, Any]:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.transfer.target.name": step.target or None,
        "gen_ai.tool.call.id": _signed(step.call_id or None),
        # A hand-off with no arguments is judged by the reply before it.
        "gen_ai.tool.call.arguments": "{}" if step.arguments == "{}" else _signed(step.arguments),
        "gen_ai.tool.call.result": _signed(step.result),
    }


def _model_call(step: Step) -> dict[str, Any]:
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": step.model or None,
        "gen_ai.provider.name": step.provider or None,
        "gen_ai.usage.input_tokens": step.input_tokens,
        "gen_ai.usage.output_tokens": step.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": step.cache_read_tokens or None,
        "gen_ai.usage.cache_write.input_tokens": step.cache_write_tokens or None,
        "gen_ai.input.messages": orjson.dumps(_request(step.turn)).decode() if step.turn else None,
        "gen_ai.output.messages": orjson.dumps([_reply(step.reply)]).decode() if step.reply else None,
    }


def _request(turn: Turn) -> list[dict[str, Any]]:
    """One signature stands for the whole history, and one for the prompt."""
    earlier = [_message("assistant", str(turn.history.whole))] if turn.last_reply else []
    return [*earlier, _message("user", turn.prompt or "")]


def _reply(reply: Message) -> dict[str, Any]:
    message = _message("assistant", reply.text.strip())
    message["parts"] += (
        {"type": "tool_call", "id": _signed(c.id or None), "name": c.name, "arguments": _fields(c.arguments)}
        for c in reply.calls
    )
    return message


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "parts": [{"type": "text", "content": _signed(text)}] if text else []}


def _fields(arguments: object) -> object:
    """Each text is signed by itself, so that another agent's prompt is seen to be that text."""
    named = parse_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(named, Mapping):
        return _signed(canonical(arguments))
    return {
        sign(str(key)): _signed(value) if isinstance(value, str) and value.strip() else [sign(repr(value))]
        for key, value in named.items()
    }


def _signed(text: str | None) -> str | None:
    # Content that is unknown has to stay unknown: two signatures of a placeholder would be a repeat.
    return text if text is None or is_placeholder(text) else f"[signed:{sign(text)}]"
