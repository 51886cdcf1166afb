"""The Vercel AI SDK's own names. From version 7 it can send the GenAI conventions instead."""

from loopstop_detection.dialects.attributes import count, name, records, words
from loopstop_detection.dialects.content import converse, messages, tool_call, unquoted
from loopstop_detection.messages import Message
from loopstop_detection.span import Attributes, Span
from loopstop_detection.step import Kind, Step
from loopstop_detection.text import canonical


def read(span: Span, step: Step) -> bool:
    attributes = span.attributes
    operation = name(attributes, "ai.operationId")
    if not operation:
        return False
    step.agent = step.agent or name(attributes, "ai.telemetry.functionId")
    if operation.endswith((".doGenerate", ".doStream")):
        _read_model(attributes, step)
    elif operation == "ai.toolCall":
        step.call_tool(name(attributes, "ai.toolCall.name") or span.name)
        step.call_id = name(attributes, "ai.toolCall.id")
        step.arguments = canonical(attributes.get("ai.toolCall.args", attributes.get("ai.toolCall.input")))
        result = attributes.get("ai.toolCall.result", attributes.get("ai.toolCall.output"))
        step.result = canonical(unquoted(result))
    elif operation.startswith(("ai.generate", "ai.stream")):
        step.kind = Kind.AGENT
    return True


def _read_model(attributes: Attributes, step: Step) -> None:
    step.kind = Kind.MODEL
    step.model = name(attributes, "ai.response.model", "ai.model.id")
    step.provider = name(attributes, "ai.model.provider").partition(".")[0]
    step.response_id = name(attributes, "ai.response.id")
    step.input_tokens = count(
        attributes, "ai.usage.inputTokens", "ai.usage.promptTokens", "gen_ai.usage.input_tokens"
    )
    step.output_tokens = count(
        attributes, "ai.usage.outputTokens", "ai.usage.completionTokens", "gen_ai.usage.output_tokens"
    )
    step.count_cached(
        count(attributes, "ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
        count(attributes, "ai.usage.inputTokenDetails.cacheWriteTokens"),
    )
    text = attributes.get("ai.response.text", attributes.get("ai.response.object"))
    calls = [tool_call(call) for call in records(attributes.get("ai.response.toolCalls"))]
    said = [Message("assistant", words([text or ""]), calls)] if calls or text is not None else []
    converse(step, messages(attributes.get("ai.prompt.messages")), said)
