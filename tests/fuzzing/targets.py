"""Each takes any bytes, and raises only if a reader has broken its promise."""

import json
from contextlib import suppress
from dataclasses import replace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from loopstop._internal.exchange import model_attributes
from loopstop._internal.formats import anthropic_messages, chat_completions, converse, responses
from loopstop_dashboards.report import stand_alone
from loopstop_detection import postmortem, replay
from loopstop_detection.dialects import read_step
from loopstop_detection.messages import Turn
from loopstop_detection.span import Span
from loopstop_processor.errors import BadTrace
from loopstop_processor.otlp.batch import from_protobuf
from loopstop_processor.otlp.files import pieces
from loopstop_processor.otlp.json_encoding import from_json
from tests.fuzzing import seeds
from tests.fuzzing.mutations import Choices, mutated
from tests.traces import DEFAULT

_FORMATS = {
    one.__name__.rpartition(".")[2]: one
    for one in (chat_completions, responses, anthropic_messages, converse)
}


def _judge(spans):
    """Whatever was read can be stored, judged and shown."""
    steps = [read_step(span) for span in spans]
    for step in steps:
        "".join((step.session, step.service, step.agent, step.user, step.model, step.tool)).encode()
        assert all(0 <= (count or 0) < 2**63 for count in (step.input_tokens, step.start_ns, step.end_ns))
    for name, own in replay.by_session(steps).items():
        made = postmortem.post_mortem(name, own, DEFAULT)
        made.model_dump_json()
        stand_alone([made]).encode()


def _accept(read):
    """A refusal is BadTrace, in words that can be sent. What is accepted can be read back from the store."""
    try:
        batches = read()
    except BadTrace as refusal:
        str(refusal).encode()
        return
    for batch in batches:
        assert bool(batch.first_fault.encode()) == bool(batch.rejected)
        for received in batch.spans:
            request = ExportTraceServiceRequest()
            request.resource_spans.add().MergeFromString(received.envelope)
            request.resource_spans[0].scope_spans[0].spans.append(received.original)
            ExportTraceServiceRequest.FromString(request.SerializeToString())
        _judge(received.span for received in batch.spans)


def protobuf_bytes(data):
    _accept(lambda: [from_protobuf(data)])


def json_bytes(data):
    _accept(lambda: [from_json(data)])


def file_bytes(data):
    _accept(lambda: [batch for batch, _ in pieces(lambda: data, str.encode)])


def json_values(data):
    choices = Choices(data)
    json_bytes(json.dumps(mutated(choices.among(seeds.DOCUMENTS), choices)).encode())


def dialects(data):
    choices = Choices(data)
    spans = list(choices.among(seeds.SPANS))
    at = choices.among(range(len(spans)))
    content = mutated([dict(spans[at].attributes), *(dict(one) for _, one in spans[at].events)], choices)
    # What is not a mapping cannot come where attributes do.
    with suppress(TypeError, ValueError, KeyError):
        attributes, *events = map(dict, (one for one in content if isinstance(one, dict)))
        named = [(name, one) for (name, _), one in zip(spans[at].events, events, strict=False)]
        spans[at] = replace(spans[at], attributes=attributes, events=named, cut_short=len(data) % 2 == 1)
    # Enough laps for a finding, whose words quote the spoiled span.
    _judge(
        replace(
            span,
            span_id=f"{lap}{span.span_id[1:]}",
            start_ns=span.start_ns + lap * 5 * 10**9,
            end_ns=span.end_ns + lap * 5 * 10**9,
        )
        for lap in range(5)
        for span in spans
    )


def formats(data):
    choices = Choices(data)
    name = choices.among(list(_FORMATS))
    wire, exchange = _FORMATS[name], dict(seeds.EXCHANGES[name])
    part = choices.among(list(exchange))
    if isinstance(spoiled := mutated(exchange[part], choices), type(exchange[part])):
        exchange[part] = spoiled
    exchange = json.loads(json.dumps(exchange))
    streamed = {}
    for event in exchange["events"]:
        wire.add_event(streamed, event if isinstance(event, dict) else {})
    request = wire.read_request(exchange["request"])
    Turn.of(request.messages)
    for answer in (wire.read_answer(exchange["answer"]), wire.read_answer(streamed)):
        _judge([Span("a" * 32, "b" * 16, "", "chat", 1, 2, model_attributes(request, answer), {})])
    if wire is not converse:
        list(wire.tool_outputs(exchange["request"]))
        wire.add_words(exchange["request"], "Stop.")


# With the inputs to start from. The others take bytes as choices.
OF_BYTES = {protobuf_bytes: seeds.PROTOBUF, json_bytes: seeds.JSON, file_bytes: seeds.FILES}
OF_CHOICES = (json_values, dialects, formats)
