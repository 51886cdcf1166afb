"""Does the engine's time per step, or its memory, grow with a session?

    python benchmarks/engine.py

Each session is one agent whose tool calls bring 1 KB of made-up text. A step is one model call or tool call,
from its span to its findings, with every detector of the default policy on.
"""

import json
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator

from loopstop_detection.dialects import read_step
from loopstop_detection.policy import Policy
from loopstop_detection.session import Session
from loopstop_detection.span import Span

# Budgets stay on but out of reach, so that the long session is judged like the short one.
_POLICY = Policy.model_validate(
    {
        "budgets": {
            "run": dict.fromkeys(("steps", "tool_calls", "seconds", "tokens", "dollars", "same_tool"), 10**12)
        }
    }
)
_TIMED = 1000


def spans(steps: int, topic_of: Callable[[int], int]) -> Iterator[Span]:
    chance = random.Random(1)
    vocabulary = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 9))) for _ in range(5000)]
    vocabulary += [str(number) for number in range(200)]
    for number in range(steps):
        topic = topic_of(number // 2)
        arguments = {"query": " ".join(random.Random(topic).choices(vocabulary, k=4))}
        if number % 2:
            attributes: dict[str, object] = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": "search",
                "gen_ai.tool.call.arguments": json.dumps(arguments),
                "gen_ai.tool.call.result": " ".join(random.Random(-topic).choices(vocabulary, k=160)),
            }
        else:
            call = {"type": "tool_call", "id": f"call_{number}", "name": "search", "arguments": arguments}
            attributes = {
                "gen_ai.operation.name": "chat",
                "gen_ai.request.model": "gpt-4o-mini",
                "gen_ai.usage.input_tokens": 2000,
                "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [call]}]),
            }
        start_ns = (1_800_000_000 + number) * 10**9
        yield Span("a" * 32, f"{number:016x}", "b" * 16, "", start_ns, start_ns + 10**9, attributes, {})


def microseconds(steps: int, topic_of: Callable[[int], int]) -> list[float]:
    session, times = Session(_POLICY), []
    for span in spans(steps, topic_of):
        started = time.perf_counter()
        session.observe(read_step(span))
        times.append((time.perf_counter() - started) * 1e6)
    return times[-_TIMED:]


def kibibytes(steps: int, topic_of: Callable[[int], int]) -> float:
    tracemalloc.start()
    session = Session(_POLICY)
    for span in spans(steps, topic_of):
        session.observe(read_step(span))
    held = tracemalloc.get_traced_memory()[0]
    del session
    held -= tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held / 1024


def main() -> None:
    sessions: dict[str, Callable[[int], int]] = {
        "all new": lambda n: n + 1,
        "a cycle of 3": lambda n: n % 3 + 1,
    }
    microseconds(1000, sessions["all new"])  # Loads the price table.
    print(f"{'session':14}{'steps':>8}{'mean µs':>10}{'p99 µs':>10}{'held KiB':>10}")
    for name, topic_of in sessions.items():
        for steps in (1000, 10_000, 100_000):
            times = microseconds(steps, topic_of)
            mean, held = statistics.mean(times), kibibytes(steps, topic_of)
            p99 = statistics.quantiles(times, n=100)[-1]
            print(f"{name:14}{steps:8,}{mean:10.0f}{p99:10.0f}{held:10.0f}")


if __name__ == "__main__":
    main()
