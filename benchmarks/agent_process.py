"""One agent of `agent.py`. It imports only what its set-up needs, and prints its figures as JSON."""

import gc
import json
import os
import random
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2
import openai

MODEL = "scripted"
_WARM_UP_STEPS = 3
_WARM_UP_CALLS = 20
_QUEUED_BYTES = 200_000
_chance = random.Random(1)
_WORDS = ["".join(_chance.choices("etaoinshrdlu", k=_chance.randint(2, 9))) for _ in range(5000)]


def words(count: int) -> str:
    return " ".join(_chance.choices(_WORDS, k=count))


def reply(call_id: str) -> dict[str, Any]:
    function = {"name": "search", "arguments": json.dumps({"query": words(4)})}
    return {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}


def result(call_id: str) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call_id, "content": words(160)}


def instrument(backend: str) -> Any:
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "SPAN_ONLY"
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider, instrumentor = TracerProvider(), OpenAIInstrumentor()  # type: ignore[no-untyped-call]
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{backend}/v1/traces")))
    instrumentor.instrument(tracer_provider=provider)
    return provider, instrumentor


def start_loopstop() -> None:
    import loopstop

    loopstop.init(service="benchmark")


def conversation(client: openai.OpenAI, turns: int, stream: bool = False) -> Iterator[None]:
    """A plain loop that keeps its task and its last turns. It yields after each step."""
    messages: list[Any] = [{"role": "user", "content": words(20)}]
    for number in range(turns):
        messages += reply(f"earlier_{number}"), result(f"earlier_{number}")
    while True:
        if stream:
            with client.chat.completions.stream(model=MODEL, messages=messages) as events:
                said: Any = events.get_final_completion().choices[0].message
        else:
            said = client.chat.completions.create(model=MODEL, messages=messages).choices[0].message
        if not said.tool_calls:
            return
        (call,) = said.tool_calls
        function = {"name": call.function.name, "arguments": call.function.arguments}
        asked = [{"id": call.id, "type": "function", "function": function}]
        messages += {"role": "assistant", "content": said.content, "tool_calls": asked}, result(call.id)
        del messages[1 : -2 * max(turns, 1)]
        yield


def cpu(backend: str, parts: list[str], steps: int, turns: int, stream: bool, model: str) -> dict[str, float]:
    if "instrumentor" in parts:
        instrument(backend)
    if "loopstop" in parts:
        start_loopstop()
    loop = conversation(openai.OpenAI(base_url=model, api_key="none"), turns, stream)
    for _ in range(_WARM_UP_STEPS):
        next(loop)
    started, in_line = time.process_time(), time.thread_time()
    for _ in range(steps):
        next(loop)
    return {
        "ms": (time.process_time() - started) * 1000 / steps,
        "in line": (time.thread_time() - in_line) * 1000 / steps,
    }


def memory(backend: str, calls: int, session_calls: int) -> dict[str, float]:
    made = 0

    def answer(_: httpx2.Request) -> httpx2.Response:
        is_last = made % session_calls == 0
        message = {"role": "assistant", "content": words(50)} if is_last else reply(os.urandom(8).hex())
        choice = {"index": 0, "finish_reason": "stop" if is_last else "tool_calls", "message": message}
        usage = {"prompt_tokens": 500, "completion_tokens": 20}
        return httpx2.Response(200, json={"id": "a", "model": MODEL, "choices": [choice], "usage": usage})

    http = httpx2.Client(transport=httpx2.MockTransport(answer))
    client = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http)

    def work(count: int) -> Iterator[None]:
        nonlocal made
        for made in range(1, count + 1):
            if (made - 1) % session_calls == 0:
                loop = conversation(client, turns=0)
            yield next(loop, None)

    provider, instrumentor = instrument(backend)
    deque(work(_WARM_UP_CALLS), 0)
    provider.force_flush()
    instrumentor.uninstrument()
    figures = {"before": megabytes()}
    start_loopstop()
    marks = {1: "+ at first", calls // 10: "+ at a tenth", calls: "+ at the end"}
    for _ in work(calls):
        keep_up()
        if made in marks:
            figures[marks[made]] = megabytes() - figures["before"]
    return figures | price_table()


def keep_up() -> None:
    """With a model this fast, spans would queue for the server as they do only in an outage."""
    from loopstop._internal import lifecycle

    link = lifecycle.runtime().link
    assert link
    while link._spans._bytes > _QUEUED_BYTES:
        time.sleep(0.005)


def price_table() -> dict[str, float]:
    before = megabytes()
    import genai_prices

    genai_prices.calc_price(genai_prices.Usage(), "gpt-4o", provider_id="openai")
    return {"price table": megabytes() - before}


def megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


if __name__ == "__main__":
    orders = json.loads(sys.argv[1])
    measure: Any = {"cpu": cpu, "memory": memory}[orders.pop("measure")]
    print(json.dumps(measure(**orders)))
