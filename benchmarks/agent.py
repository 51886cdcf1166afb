"""What does Loopstop cost the agent that it runs in?

    python benchmarks/agent.py [--only cpu|memory] [--seconds 20] [--steps 100000]

The agent is a plain loop on the real `openai` client, whose tool gives results of 1 KB. Loopstop has its
defaults, masking included, and a real server whose budgets are out of reach. `instrumentor` is
OpenTelemetry's own for OpenAI, with content on, the SDK's batching and the OTLP exporter. Its backend
discards what it gets.

CPU is that of all of a process's threads, for one model call and the tool call that it asks for. Each set-up
has a process of its own. The scripted model is in another and takes a second, so that no two calls share an
export. `in line` is the part of Loopstop's that is spent on the agent's own thread.

Memory is the resident set, on Linux. Half of the steps are model calls and half tool calls. `before` has the
client, SDK, exporter and instrumentor loaded and used. To be quick, the instrumentor is then switched off, a
request holds only the task and the last turn, and the model is a transport inside the client that answers at
once. At that pace the `burst` detector is off, and the loop waits whenever 200 KB of spans are queued.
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

_SET_UPS: tuple[list[str], ...] = ([], ["instrumentor"], ["loopstop"], ["instrumentor", "loopstop"])
# Turns of history, and whether the reply is streamed.
_HISTORIES = {"10 turns": (10, False), "200 turns, 260 KB": (200, False), "10 turns, 100 events": (10, True)}
_BUDGETS = ("steps", "tool_calls", "seconds", "tokens", "dollars", "same_tool")
# The model has a price of its own, so that the price table stays out of the other figures.
_POLICY = "".join(f"budgets.run.{name} = {10**12}\n" for name in _BUDGETS)
_POLICY += 'detectors.burst.action = "off"\n'
_POLICY += f"prices.{MODEL} = {{ input = 1, output = 1 }}\n"


class Agents:
    def __init__(self, port: int, backend: str) -> None:
        self.port = port
        self._backend = backend

    def start(self, measure: str, **orders: Any) -> "subprocess.Popen[str]":
        orders |= {"backend": self._backend, "measure": measure}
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
            running = [agents.start("cpu", parts=parts, **orders) for parts in _SET_UPS]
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
    sessions = {"one session": steps // 2, "sessions of 5 model calls": 5}
    running = [agents.start("memory", calls=steps // 2, session_calls=calls) for calls in sessions.values()]
    for name, agent in zip(sessions, running, strict=True):
        table.add(name, figures(agent))
    print(f"The server got {meter.grown('loopstop_spans_total'):,.0f} spans.")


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
