"""What does Loopstop cost the agent that it runs in?

    python benchmarks/agent.py [--only cpu|memory] [--seconds 20] [--steps 100000]

The agent is a plain loop on the real `openai` client. A step is a model call and the tool call that it asks
for, with a result of 1 KB. Loopstop has its defaults, masking included, and a real server whose budgets are
out of reach. `instrumentor` is OpenTelemetry's own for OpenAI, with content on, the SDK's batching and the
OTLP exporter, sending to a backend that discards. Each set-up has a process of its own.

CPU is that of all the process's threads. The scripted model is in another process and takes a second, so each
step pays for its own exports. `in line` is the part of Loopstop's that the agent's own thread waits for.

Memory is the resident set, on Linux. To be quick, the model is a transport inside the real client that
answers at once, and a request holds only the task and the last turn. The baseline takes a tenth of the steps,
so any later growth of its own is counted as Loopstop's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from agent_process import MODEL, words
from serving import Meter, Table, prepare, server

from loopstop.testing import Call, Reply, ScriptedModel

_SET_UPS = {"client": [], "instrumentor": ["instrumentor"], "loopstop": ["loopstop"]}
_SET_UPS["both"] = ["instrumentor", "loopstop"]
# Turns of history, and whether the reply is streamed.
_HISTORIES = {"10 turns": (10, False), "200 turns, 260 KB": (200, False), "10 turns, 100 events": (10, True)}
_BUDGETS = ("steps", "tool_calls", "seconds", "tokens", "dollars", "same_tool")
# The model has a price of its own, so that the price table stays out of the other figures.
_POLICY = "".join(f"budgets.run.{name} = {10**12}\n" for name in _BUDGETS)
_POLICY += f"detectors.burst.calls_per_minute = {10**12}\n"
_POLICY += f"prices.{MODEL} = {{ input = 1, output = 1 }}\n"


class Agents:
    def __init__(self, port: int, backend: str) -> None:
        self.port = port
        self._backend = backend

    def start(self, set_up: str, measure: str, **orders: Any) -> "subprocess.Popen[str]":
        orders |= {"parts": _SET_UPS[set_up], "backend": self._backend, "measure": measure}
        return subprocess.Popen(
            [sys.executable, Path(__file__).with_name("agent_process.py"), json.dumps(orders)],
            env=os.environ | {"LOOPSTOP_URL": f"http://127.0.0.1:{self.port}", "no_proxy": "127.0.0.1"},
            stdout=subprocess.PIPE,
            text=True,
        )


def figures(agent: "subprocess.Popen[str]") -> dict[str, float]:
    printed, _ = agent.communicate()
    if agent.returncode:
        raise SystemExit("an agent of the benchmark failed")
    return dict(json.loads(printed))


def cpu(agents: Agents, steps: int) -> None:
    def script(request: Any) -> Reply:
        text = words(250) if request.body.get("stream") else ""
        return Reply(text=text, calls=[Call("search", {"query": words(4)})], seconds=1)

    table = Table("CPU, ms a step")
    for name, (turns, stream) in _HISTORIES.items():
        with ScriptedModel(script) as model:
            orders = {"steps": steps, "turns": turns, "stream": stream, "model": model.url}
            running = [agents.start(set_up, "cpu", **orders) for set_up in _SET_UPS]
            client, theirs, ours, both = map(figures, running)
        row = {
            "client": client["ms"],
            "+ instrumentor": theirs["ms"] - client["ms"],
            "+ Loopstop": ours["ms"] - client["ms"],
            "in line": ours["in line"] - client["in line"],
            "+ both": both["ms"] - client["ms"],
        }
        table.add(name, row)


def memory(agents: Agents, steps: int) -> None:
    table, meter = Table(f"MB after {steps:,} steps"), Meter(agents.port)
    sessions = {"one session": steps, "sessions of 5 steps": 5}
    running = {
        name: (
            agents.start("instrumentor", "memory", steps=steps // 10, session_steps=length),
            agents.start("both", "memory", steps=steps, session_steps=length),
        )
        for name, length in sessions.items()
    }
    for name, pair in running.items():
        theirs, both = map(figures, pair)
        row = {
            "with instrumentor": theirs["MB"],
            "+ Loopstop": both["MB"] - theirs["MB"],
            "at a tenth": both["MB at a tenth"] - theirs["MB"],
        }
        table.add(name, row)
    print(f"The server got {meter.grown('loopstop_spans_total'):,.0f} spans from Loopstop.")
    loaded = figures(agents.start("both", "price table"))
    print(f"The price table adds {loaded['MB']:.1f} MB, and takes {loaded['ms']:.0f} ms once.")


class _Discarding(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


@contextmanager
def backend() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Discarding) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}"
        listening.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("cpu", "memory"))
    parser.add_argument("--seconds", type=int, default=20, help="for each row of CPU")
    parser.add_argument("--steps", type=int, default=100_000, help="for each row of memory")
    options = parser.parse_args()
    prepare()
    with tempfile.TemporaryDirectory() as folder, backend() as url:
        (policy := Path(folder, "policy.toml")).write_text(_POLICY)
        with server("--policy", str(policy)) as port:
            if options.only != "memory":
                cpu(Agents(port, url), options.seconds)
            if options.only != "cpu":
                memory(Agents(port, url), options.steps)


if __name__ == "__main__":
    main()
