"""Model spans from before the GenAI conventions named operations, with numbered prompts and completions."""

from typing import Any

from loopstop_detection.dialects import genai
from loopstop_detection.dialects.attributes import name, numbered
from loopstop_detection.dialects.content import converse, message, messages
from loopstop_detection.messages import Message
from loopstop_detection.span import Span
from loopstop_detection.step import MODEL, Step

# A span with one of these says what it is, or is an agent's, which repeats the usage of its model calls.
_NOT_A_MODEL_CALL = (
    "gen_ai.operation.name",
    "openinference.span.kind",
    "traceloop.span.kind",
    "gen_ai.agent.name",
    "agent.name",
)


def read(span: Span, step: Step) -> bool:
    attributes = span.attributes
    if request_type := name(attributes, "llm.request.type"):
        is_model_call = request_type in ("chat", "completion")
    else:
        # Some SDKs drop the oldest attributes at their limit, which leaves only the completion to go by.
        is_model_call = "gen_ai.completion.0.role" in attributes or (
            "gen_ai.system" in attributes
            and "gen_ai.request.model" in attributes
            and not any(key in attributes for key in _NOT_A_MODEL_CALL)
            and "embed" not in span.name.lower()
        )
    if is_model_call:
        genai.read_model(span, step)
    return is_model_call


def fill(span: Span, step: Step) -> None:
    """Read messages under the old names, which also come on spans that do name their operation."""
    if step.kind is not MODEL or (step.turn and step.reply):
        return
    keys = " ".join(span.attributes)
    if "gen_ai.prompt" not in keys and "gen_ai.completion" not in keys:
        return
    if span.cut_short and "gen_ai.prompt.0.role" in span.attributes:
        # The attribute limit took the history's end, and what is left would pass for an earlier request.
        step.cut_short = True
    else:
        converse(step, _read(span, "gen_ai.prompt", "user"), _read(span, "gen_ai.completion", "assistant"))


def _read(span: Span, prefix: str, role: str) -> list[Message]:
    flattened = [message(_unflattened(one), role) for one in numbered(span.attributes, prefix)]
    return flattened or messages(span.attributes.get(prefix), role)


def _unflattened(record: dict[str, Any]) -> dict[str, Any]:
    return {**record, "tool_calls": numbered(record, "tool_calls") or record.get("tool_calls")}
