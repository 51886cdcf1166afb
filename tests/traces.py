"""Builds OTLP spans in the GenAI conventions, as an instrumented agent would send them."""

import base64
import copy
import json
import secrets
import time
from types import SimpleNamespace

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from loopstop_detection import replay, stamps
from loopstop_detection.dialects import read_step
from loopstop_detection.policy import Policy, parse_policy
from loopstop_processor.otlp.batch import from_protobuf

DEFAULT = Policy()


class Agent:
    """Plays an agent against a clock. `history` resends the conversation; `plain` is a bare client loop."""

    def __init__(self, session="s1", name="agent", history=False, plain=False):
        self.session, self.name, self.plain = session, name, plain
        self.history = history or plain
        self.spans, self.extra = [], {}
        self.clock = SimpleNamespace(now=time.time() - 86_400)
        self.trace_id, self.parent_id = secrets.token_bytes(16), secrets.token_bytes(8)
        self.messages, self.sent = [], 0

    def colleague(self, name):
        """Another agent in the same trace, on the same clock."""
        other = copy.copy(self)
        other.name, other.parent_id, other.messages, other.sent = name, secrets.token_bytes(8), [], 0
        return other

    def wait(self, seconds):
        self.clock.now += seconds
        return self

    def new_trace(self):
        self.trace_id, self.parent_id = secrets.token_bytes(16), secrets.token_bytes(8)
        return self

    def prompt(self, text):
        self.messages.append({"role": "user", "parts": [{"type": "text", "content": text}]})
        return self

    def reply(self, text="", calls=(), tokens=None, seconds=1.0, **more):
        """A model call. `calls` holds pairs of a tool and its arguments. Returns their ids."""
        ids = [f"call_{secrets.token_hex(4)}" for _ in calls]
        parts = [{"type": "text", "content": text}] + [
            {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}
            for call_id, (name, arguments) in zip(ids, calls, strict=True)
        ]
        sent = (
            self.messages if self.history else [m for m in self.messages[self.sent :] if m["role"] == "user"]
        )
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.input.messages": json.dumps(sent) if sent else None,
            "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}]),
            "gen_ai.usage.input_tokens": tokens,
            "gen_ai.usage.output_tokens": tokens and 10,
            **self.extra,
            **more,
        }
        self.span("chat", attributes, seconds)
        self.messages.append({"role": "assistant", "parts": parts})
        self.sent = len(self.messages)
        return ids

    def tool(self, name, arguments, result, call_id=None, seconds=0.1, target=None):
        answer = {"type": "tool_call_response", "id": call_id, "response": result}
        self.messages.append({"role": "tool", "parts": [answer]})
        if self.plain:
            return self.wait(seconds)
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": call_id,
            "gen_ai.tool.call.arguments": None if arguments is None else json.dumps(arguments),
            "gen_ai.tool.call.result": result,
            "gen_ai.transfer.target.name": target,
            **self.extra,
        }
        self.span(f"execute_tool {name}", attributes, seconds)
        return self

    def step(self, name, arguments, result, text="", tokens=None, seconds=0.1, target=None):
        """A model call that asks for one tool, and then that tool."""
        (call_id,) = self.reply(text, [(name, arguments)], tokens)
        return self.tool(name, arguments, result, call_id, seconds, target)

    def hand_off(self, target, message):
        return self.step("pass_on", {"message": message}, None, target=target)

    def loop(self, times, **options):
        for _ in range(times):
            self.step("search_web", {"query": "acme"}, "No results.", **options)
        return self

    def edit_and_test(self, times):
        for attempt in range(times):
            self.step("edit", {"text": f"attempt {attempt}"}, "ok").step(
                "shell", {"run": "pytest"}, "1 failed"
            )
        return self

    def span(self, name, attributes, seconds=0.0):
        span = Span(
            trace_id=secrets.token_bytes(16) if self.plain else self.trace_id,
            parent_span_id=b"" if self.plain else self.parent_id,
            span_id=secrets.token_bytes(8),
            name=name,
            start_time_unix_nano=int(self.clock.now * 1e9),
            end_time_unix_nano=int(self.wait(seconds).clock.now * 1e9),
        )
        put(span, {"gen_ai.conversation.id": self.session, "gen_ai.agent.name": self.name, **attributes})
        self.spans.append(span)
        self.wait(0.001)
        return span


def put(holder, attributes):
    for key, value in attributes.items():
        if isinstance(value, int):
            holder.attributes.add(key=key).value.int_value = value
        elif isinstance(value, float):
            holder.attributes.add(key=key).value.double_value = value
        elif value is not None:
            holder.attributes.add(key=key).value.string_value = value


def stamped(spans, run="run-1", stream="stream-1"):
    """The spans as Loopstop's own library would have numbered them."""
    for sequence, span in enumerate(spans, start=1):
        put(span, {stamps.RUN: run, stamps.BRANCH: stream, stamps.STREAM: stream, stamps.SEQUENCE: sequence})
    return spans


def request(spans, service="test", scope="tests"):
    made = ExportTraceServiceRequest()
    group = made.resource_spans.add()
    put(group.resource, {"service.name": service})
    group.scope_spans.add(scope={"name": scope}, spans=spans)
    return made


def protobuf(spans, **options):
    return request(spans, **options).SerializeToString()


def document(spans):
    """A request in OTLP's JSON, with hex ids."""
    made = MessageToDict(request(spans), use_integers_for_enums=True)
    for span in made["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[key] = base64.b64decode(span[key]).hex()
    return made


def steps(spans, **options):
    return [read_step(received.span) for received in from_protobuf(protobuf(spans, **options)).spans]


def reports(spans, policy=DEFAULT):
    return list(replay.analyze(steps(spans), policy))


def report(agent, policy=DEFAULT):
    (only,) = reports(agent.spans, policy)
    return only


def played(calls, policy=DEFAULT, prompt="Go.", **options):
    """The report on an agent that makes these calls, each a tool, its arguments and its result."""
    agent = Agent().prompt(prompt)
    for call in calls:
        agent.step(*call, **options)
    return report(agent, policy)


def found(made):
    """Each finding's detector, and how many tool calls had run."""
    return [(finding.detector, finding.after_tool_calls) for finding in made.findings]


def policy(text):
    return parse_policy(text.encode())
