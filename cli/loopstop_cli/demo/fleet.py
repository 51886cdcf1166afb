"""Starting the demo's server and agents as processes, and ending them."""

import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from loopstop_cli.terminal import Failure

_LOOPSTOP = (sys.executable, "-m", "loopstop_cli")
_PATIENCE_SECONDS = 120

TASKS = {
    "researcher": "Which seal does the K2 pump take?",
    "coder": "Make the CSV tests pass.",
    "searcher": "Find Acme's third-quarter revenue.",
}


@dataclass(frozen=True)
class Outcome:
    name: str
    exit_code: int
    answer: str
    complaints: str


@contextmanager
def server(folder: Path) -> Iterator[str]:
    """Yields the URL of a server on free ports."""
    command = [*_LOOPSTOP, "serve", "--port", "0", "--grpc-port", "0", "--data", str(folder / "data")]
    log = folder / "server.log"
    with log.open("w") as errors, _process(command, {}, stderr=errors.fileno()) as process:
        assert process.stdout
        announced = re.search(r"http://\S+", process.stdout.readline())
        if not announced:
            process.wait()
            raise Failure(f"the demo's server did not start: {log.read_text().strip()}")
        yield announced.group()


def run_agents(url: str, model: Mapping[str, str]) -> Iterator[Outcome]:
    """Yields each agent's outcome as it ends."""
    with ThreadPoolExecutor(len(TASKS) + 1) as threads, ExitStack() as stack:

        def start(name: str, module: str, *arguments: str, fds: Sequence[int] = ()) -> subprocess.Popen[str]:
            agent = [sys.executable, "-m", f"loopstop_cli.demo.{module}", name, *arguments]
            command = [*_LOOPSTOP, "run", "--url", url, "--service", name, "--", *agent]
            return stack.enter_context(_process(command, model, fds=fds))

        def start_colleague(
            name: str, own: socket.socket, other: socket.socket, *task: str
        ) -> subprocess.Popen[str]:
            return start(
                name, "colleague", str(own.fileno()), str(other.getsockname()[1]), *task, fds=[own.fileno()]
            )

        alone = {name: start(name, "agent", task) for name, task in TASKS.items()}
        with (
            socket.create_server(("127.0.0.1", 0)) as first,
            socket.create_server(("127.0.0.1", 0)) as second,
        ):
            planner = start_colleague("planner", first, second, "Get the launch plan approved.")
            reviewer = start_colleague("reviewer", second, first)

        # The reviewer's input is closed, which ends it, only when the planner is done.
        groups = [
            *({name: process} for name, process in alone.items()),
            {"planner": planner, "reviewer": reviewer},
        ]
        for ended in as_completed([threads.submit(_wait_in_turn, group) for group in groups]):
            yield from ended.result()


def _wait_in_turn(processes: Mapping[str, subprocess.Popen[str]]) -> list[Outcome]:
    outcomes = []
    for name, process in processes.items():
        try:
            answer, complaints = process.communicate(timeout=_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise Failure(f"the demo's {name} did not end within {_PATIENCE_SECONDS} seconds") from None
        outcomes.append(Outcome(name, process.returncode, answer.strip(), complaints.strip()))
    return outcomes


@contextmanager
def _process(
    command: list[str], extra: Mapping[str, str], stderr: int = subprocess.PIPE, fds: Sequence[int] = ()
) -> Iterator[subprocess.Popen[str]]:
    # The user's own settings could point the demo at their server, their store or their API key.
    own = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("LOOPSTOP_", "OPENAI_", "OTEL_"))
    }
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={**own, **extra},
        text=True,
        pass_fds=fds,
    )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
