"""Sound input for each reader, the same in every run."""

import gzip
import json
from unittest.mock import patch

from loopstop.testing import Call, Reply
from loopstop.testing._apis import Completion, anthropic_messages, chat_completions, responses
from loopstop_detection import guards, stamps
from loopstop_detection.seals import Seal
from loopstop_processor.otlp.batch import from_protobuf
from tests.detection import dialect_shapes as shapes
from tests.traces import Agent, document, protobuf, report, stamped


def _runs():
    results = ["No results."] * 2
    yield from (shapes.run(results, model).spans for model in shapes.MODEL_SHAPES)
    yield from (shapes.run(results, shapes.genai, tool).spans for tool in shapes.TOOL_SHAPES)
    ours = Agent(history=True).prompt("Go.")
    ours.extra = {"gen_ai.request.model": "gpt-4o", **dict.fromkeys(guards.KEYS[:1] + guards.KEYS[4:], 1)}
    ours.loop(1, tokens=100).hand_off("billing", "Yours.")
    (finding,) = report(Agent().loop(5)).findings
    ours.span("loopstop.finding", {stamps.FINDING: finding.model_dump_json()})
    ours.span("loopstop.stop", {stamps.STOP: json.dumps({"reason": "a loop", "run": "run-1"})})
    ours.span("progress", {guards.PROGRESS: 0.5, stamps.DEPTH: 1, **Seal(signature="a").attributes()})
    yield stamped(ours.spans)


def _counted_bytes(size, numbers=iter(range(1, 10**6))):  # noqa: B008
    return next(numbers).to_bytes(size)


with patch("secrets.token_bytes", _counted_bytes), patch("time.time", lambda: 1_800_000_000):
    RUNS = list(_runs())

SPANS = [[received.span for received in from_protobuf(protobuf(run)).spans] for run in RUNS]
DOCUMENTS = [document(run[:2]) for run in RUNS]
PROTOBUF = [protobuf(run[:2]) for run in RUNS]
JSON = [json.dumps(one).encode() for one in DOCUMENTS]
FILES = [
    *(PROTOBUF[0] + PROTOBUF[-1], JSON[-1] + b"\n" + JSON[0], b"[%b]" % JSON[-1]),
    *(JSON[-1].decode().encode("utf-16"), gzip.compress(JSON[-1], mtime=0)),
    b"".join(len(one).to_bytes(4) + one for one in (PROTOBUF[-1], JSON[-1])),
]

_COMPLETION = Completion(1, "gpt-4o", Reply(text="Looking.", calls=[Call("search", {"query": "acme"})]), 9, 3)
_PARTS = [{"type": "text", "text": "Go."}, {"type": "image", "source": {"data": "AAAA"}}]
_USE = {"id": "c1", "toolUseId": "c1", "call_id": "c1", "name": "search", "input": {"query": "acme"}}


def _exchange(api, request):
    events = [event for event in api.events(_COMPLETION, request) if isinstance(event, dict)]
    return {"request": {"model": "gpt-4o", **request}, "answer": api.whole(_COMPLETION), "events": events}


EXCHANGES = {
    "chat_completions": _exchange(
        chat_completions,
        {
            "messages": [{"role": "user", "content": _PARTS}, *shapes.wire_history([("c1", "None.")])],
            "stream_options": {"include_usage": True},
        },
    ),
    "responses": _exchange(
        responses,
        {
            "instructions": "Be brief.",
            "previous_response_id": "resp_1",
            "input": [
                {"role": "user", "content": _PARTS},
                {"type": "function_call", **_USE},
                {"type": "function_call_output", "call_id": "c1", "output": "None."},
            ],
        },
    ),
    "anthropic_messages": _exchange(
        anthropic_messages,
        {
            "system": "Be brief.",
            "messages": [
                {"role": "user", "content": _PARTS},
                {"role": "assistant", "content": [{"type": "tool_use", **_USE}]},
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "c1", "content": _PARTS}],
                },
            ],
        },
    ),
    "converse": {
        "request": {
            "system": [{"text": "Be brief."}],
            "messages": [
                {"role": "assistant", "content": [{"text": "Looking."}, {"toolUse": _USE}]},
                {"role": "user", "content": [{"toolResult": {"toolUseId": "c1", "content": [{"json": {}}]}}]},
            ],
        },
        "answer": {"content": [{"toolUse": _USE}], "usage": {"inputTokens": 9}, "stopReason": "tool_use"},
        "events": [
            {"contentBlockDelta": {"delta": {"text": "Looking."}}},
            {"contentBlockStop": {}},
            {"contentBlockStart": {"start": {"toolUse": {"toolUseId": "c1", "name": "search"}}}},
            {"contentBlockDelta": {"delta": {"toolUse": {"input": '{"query": "acme"}'}}}},
            {"messageStop": {"stopReason": "tool_use"}},
            {"metadata": {"usage": {"inputTokens": 9, "outputTokens": 3, "totalTokens": 12}}},
        ],
    },
}
