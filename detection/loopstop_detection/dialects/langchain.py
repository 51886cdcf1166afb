"""Instrumentors of LangChain record a tool call inside the framework's envelope, whose ids never repeat."""

from collections.abc import Mapping
from typing import Any

from loopstop_detection.step import Step
from loopstop_detection.text import canonical, parse_json


def unwrap(step: Step) -> None:
    """Replace a tool step's arguments and result by what the envelopes hold, if they are envelopes."""
    if step.arguments and step.arguments.startswith('{"input_str":'):
        envelope = _record(parse_json(step.arguments))
        if envelope.keys() >= {"tags", "metadata"}:
            step.arguments = canonical(envelope.get("inputs", envelope["input_str"]))
    if step.result and '"tool_call_id"' in step.result:
        message = _tool_message(_record(parse_json(step.result)))
        if "content" in message and "tool_call_id" in message:
            step.result = canonical(message["content"])
            step.error |= message.get("status") == "error"


def _tool_message(envelope: Mapping[str, Any]) -> Mapping[str, Any]:
    if envelope.get("type") == "tool":
        return _record(envelope.get("data", envelope))
    serialized = _record(envelope.get("output"))
    return _record(serialized.get("kwargs")) if "lc" in serialized else {}


def _record(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
