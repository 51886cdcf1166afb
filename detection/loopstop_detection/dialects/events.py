"""Content that is in a span's events, where Strands and older GenAI instrumentors put it."""

from collections.abc import Iterator

from loopstop_detection.dialects.attributes import name, record, records
from loopstop_detection.dialects.content import converse, message, messages, plain
from loopstop_detection.messages import Message
from loopstop_detection.span import Attributes, Event, Span
from loopstop_detection.step import Kind, Step
from loopstop_detection.text import canonical

_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}


def fill(span: Span, step: Step) -> None:
    """Add the content that the span's attributes did not give."""
    if not span.events and "events" not in span.attributes:
        return
    if step.kind is Kind.MODEL and not (step.turn and step.reply):
        sent: list[Message] = []
        said: list[Message] = []
        for event, body in _events(span):
            if event in _ROLES:
                sent.append(message(body, _ROLES[event]))
            elif event == "gen_ai.choice":
                said.append(message(_chosen(body), "assistant"))
            else:
                sent += messages(body.get("gen_ai.input.messages", body.get("gen_ai.prompt")))
                said += messages(
                    body.get("gen_ai.output.messages", body.get("gen_ai.completion")), "assistant"
                )
        converse(step, sent, said)
    elif step.tool:
        for event, body in _events(span):
            _fill_tool(step, event, body)


def _fill_tool(step: Step, event: str, body: Attributes) -> None:
    arguments = [call.arguments for one in messages(body.get("gen_ai.input.messages")) for call in one.calls]
    results = [told.content for one in messages(body.get("gen_ai.output.messages")) for told in one.results]
    if event == "gen_ai.tool.message":
        arguments.append(body.get("content"))
    elif event == "gen_ai.choice":
        results.append(plain(body.get("message")))
    if arguments and step.arguments is None:
        step.arguments = canonical(arguments[0])
    if results and step.result is None:
        step.result = canonical(results[0])


def _events(span: Span) -> Iterator[Event]:
    for event, attributes in span.events:
        yield event, record(attributes.get("gen_ai.event.content")) or attributes
    # Pydantic AI's and Logfire's first format lists the events in one attribute.
    for body in records(span.attributes.get("events")):
        yield name(body, "event.name"), body


def _chosen(choice: Attributes) -> Attributes:
    """A choice holds a whole message, or only its content."""
    content = choice.get("message", choice.get("content"))
    whole = record(content)
    if whole.keys() & {"role", "tool_calls"} or whole.keys() == {"content"}:
        return whole
    return {"content": content, "tool_calls": choice.get("tool_calls")}
