"""Does the engine's time per step, or its memory, grow with a session?

    python benchmarks/engine.py

Each session is one agent whose tool calls bring 1 KB of made-up text. A step is one model call or tool call,
from its span to its findings, with every detector of the default policy on. The last 500 are timed.
"""

import gc
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from types import FunctionType, ModuleType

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
_SIZES = (1000, 10_000, 100_000)
_TIMED = 500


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


def kibibytes(session: Session) -> float:
    """The size of all that the session can reach, but for the policy and the code."""
    seen, size, waiting = {id(_POLICY)}, 0, list[object]([session])
    while waiting:
        one = waiting.pop()
        if id(one) not in seen and not isinstance(one, type | ModuleType | FunctionType):
            seen.add(id(one))
            size += sys.getsizeof(one)
            waiting += gc.get_referents(one)
    return size / 1024


def main() -> None:
    kinds: dict[str, Callable[[int], int]] = {"all new": lambda n: n + 1, "a cycle of 3": lambda n: n % 3 + 1}
    cases = {
        (kind, steps): (Session(_POLICY), spans(steps, kinds[kind])) for kind in kinds for steps in _SIZES
    }
    for (_, steps), (session, source) in cases.items():
        for span in islice(source, steps - _TIMED):
            session.observe(read_step(span))
    # The sessions take turns, so that whatever else the machine is doing falls on all of them alike.
    times: dict[tuple[str, int], list[float]] = {case: [] for case in cases}
    for _ in range(_TIMED):
        for case, (session, source) in cases.items():
            span = next(source)
            started = time.perf_counter()
            session.observe(read_step(span))
            times[case].append((time.perf_counter() - started) * 1e6)
    print(f"{'session':14}{'steps':>8}{'mean µs':>10}{'p99 µs':>10}{'held KiB':>10}")
    for (kind, steps), taken in times.items():
        mean, p99 = statistics.mean(taken), statistics.quantiles(taken, n=100)[-1]
        print(f"{kind:14}{steps:8,}{mean:10.0f}{p99:10.0f}{kibibytes(cases[kind, steps][0]):10.0f}")


if __name__ == "__main__":
    main()
