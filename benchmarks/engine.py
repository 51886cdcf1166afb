"""What does the engine cost, in time per step and in memory per session?

    python benchmarks/engine.py [--steps 100000] [--bytes 1000000] [FILE_OR_FOLDER...]

A step is one span's way from `read_step` through the session index and the reorder buffer to its findings,
with every detector of the default policy on. Times are the thread's CPU time, with the garbage collector off
and the price table loaded. The made-up sessions are those of the ingest benchmark, with spans of 1 KB. Given
trace files, it measures their spans instead, and nothing else.
"""

import argparse
import gc
import json
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType

import large_steps
import workload

from loopstop_detection.dialects import read_step
from loopstop_detection.identity import SessionIndex
from loopstop_detection.ordering import ReorderBuffer
from loopstop_detection.policy import Policy
from loopstop_detection.session import Session
from loopstop_detection.span import Span
from loopstop_processor.otlp.batch import from_protobuf

# Budgets stay on but out of reach, so that the long session is judged like the short one.
_POLICY = Policy.model_validate(
    {
        "budgets": {
            "run": dict.fromkeys(("steps", "tool_calls", "seconds", "tokens", "dollars", "same_tool"), 10**12)
        }
    }
)
_SESSIONS = 100
_SHORT_SESSION = 20
_BATCH = 512
_TIMED = 500
_ROUNDS = 3


class Engine:
    """As the server holds it, but no step waits for others."""

    def __init__(self) -> None:
        self._index = SessionIndex(200_000)
        self.sessions: dict[str, tuple[Session, ReorderBuffer]] = {}

    def seconds(self, span: Span) -> float:
        started = time.thread_time()
        step = read_step(span)
        self._index.learn(step)
        if (name := self._index.session_of(step)) not in self.sessions:
            self.sessions[name] = (Session(_POLICY), ReorderBuffer())
        session, buffer = self.sessions[name]
        buffer.add(step, now=0)
        for item in buffer.take(math.inf):
            session.observe(item)
        return time.thread_time() - started

    def kilobytes(self) -> float:
        """The mean size of all that a session can reach, but for the policy and the code."""
        return (_size([self.sessions, _POLICY]) - _size([_POLICY])) / len(self.sessions) / 1000


def _size(waiting: list[object]) -> int:
    seen, size = set(), 0
    while waiting:
        one = waiting.pop()
        if id(one) not in seen and not isinstance(one, type | ModuleType | FunctionType):
            seen.add(id(one))
            size += sys.getsizeof(one)
            # The collector passes over keys that are strings.
            waiting += [*gc.get_referents(one), *(one if isinstance(one, dict) else ())]
    return size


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


def decoded(bodies: Iterable[bytes], most: int | None = None) -> Iterator[Span]:
    return islice((received.span for body in bodies for received in from_protobuf(body).spans), most)


def timed(source: Callable[[], Iterable[Span]]) -> tuple[list[float], Engine]:
    """Each step's least time in a few rounds, which leaves out what else the machine was doing."""
    rounds = []
    for _ in range(_ROUNDS):
        gc.collect()
        engine = Engine()
        rounds.append([engine.seconds(span) for span in source()])
    return list(map(min, *rounds)), engine


def many_sessions(cases: dict[str, Callable[[], Iterable[Span]]]) -> None:
    print(f"{'spans':32}{'steps':>8}{'mean µs':>9}{'p99 µs':>9}{'most µs':>9}", end="")
    print(f"{'KB a session':>14}{'packed':>8}{'µs to pack':>12}")
    for name, source in cases.items():
        times, engine = timed(source)
        held, started = engine.kilobytes(), time.thread_time()
        for session, _ in engine.sessions.values():
            session.pack()
        packing = (time.thread_time() - started) / len(engine.sessions)
        print(f"{name[-31:]:32}{len(times):8,}{_spread(times)}{max(times) * 1e6:9.0f}", end="")
        print(f"{held:14.1f}{engine.kilobytes():8.1f}{packing * 1e6:12.0f}")


def long_sessions(longest: int) -> None:
    kinds: dict[str, Callable[[int], int]] = {"all new": lambda n: n + 1, "a cycle of 3": lambda n: n % 3 + 1}
    sizes = [max(_TIMED, longest // part) for part in (100, 10, 1)]
    cases = {(kind, steps): (Engine(), spans(steps, kinds[kind])) for kind in kinds for steps in sizes}
    for (_, steps), (engine, source) in cases.items():
        for span in islice(source, steps - _TIMED):
            engine.seconds(span)
    # The sessions take turns, so that whatever else the machine is doing falls on all of them alike.
    times: dict[tuple[str, int], list[float]] = {case: [] for case in cases}
    for _ in range(_TIMED):
        for case, (engine, source) in cases.items():
            times[case].append(engine.seconds(next(source)))
    print(f"\n{f'the last {_TIMED} of one session':32}{'steps':>8}{'mean µs':>9}{'p99 µs':>9}{'KB':>9}")
    for (kind, steps), taken in times.items():
        print(f"{kind:32}{steps:8,}{_spread(taken)}{cases[kind, steps][0].kilobytes():9.0f}")


def large(size: int) -> None:
    sizes = (size // 10, size, size * 10)
    print(f"\n{'ms for the slowest step, at bytes':36}" + "".join(f"{one:12,}" for one in sizes))
    for name, case in large_steps.CASES.items():
        print(f"{name:36}", end="")
        for one in sizes:
            made = case.spans(one)
            print(f"{max(timed(made.copy)[0][case.untimed :]) * 1e3:12.1f}", end="", flush=True)
        print()


def _spread(times: list[float]) -> str:
    return f"{statistics.mean(times) * 1e6:9.0f}{sorted(times)[len(times) * 99 // 100] * 1e6:9.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", type=Path, metavar="FILE_OR_FOLDER")
    parser.add_argument("--steps", type=int, default=100_000, help="in the longest session")
    parser.add_argument("--bytes", type=int, default=1_000_000, help="in a large step")
    options = parser.parse_args()
    gc.disable()
    cases: dict[str, Callable[[], Iterable[Span]]] = {}
    for path in options.paths:
        if not (bodies := [body for body, _ in workload.recorded([path], _BATCH)]):
            parser.error(f"{path} holds no spans")
        cases[str(path)] = partial(decoded, bodies)
    for name in () if cases else ("stamped", "unstamped"):
        bodies = workload.healthy(_BATCH, _SESSIONS, stamped=name == "stamped")
        for steps in (_SHORT_SESSION, workload.SESSION_STEPS):
            cases[f"{name}, {steps} a session"] = partial(decoded, bodies, steps * _SESSIONS)
    many_sessions(cases)
    if not options.paths:
        long_sessions(options.steps)
        large(options.bytes)


if __name__ == "__main__":
    main()
