"""Real agent processes on one scripted model, and an operator's commands."""

import json
import sys
import threading
from collections import defaultdict
from pathlib import Path

from loopstop.testing import Call, Reply, call, say
from tests.processes import eventually, loopstop

WORKER = Path(__file__).with_name("worker.py")


class Worker:
    def __init__(self, process):
        self.process = process

    def start(self, prompt, **job):
        self.process.stdin.write(json.dumps({"prompt": prompt, **job}) + "\n")
        self.process.stdin.flush()
        return self

    def outcome(self):
        return self.process.stdout.readline().strip() or self.process.stderr.read()

    def do(self, prompt, **job):
        return self.start(prompt, **job).outcome()


class Fleet:
    """The first word of a prompt is the script. `Slow` waits in its second request for `go[prompt]`."""

    def __init__(self, server, scripted, spawn):
        self.server, self._spawn = server, spawn
        self.go = defaultdict(threading.Event)
        self.model = scripted(self._reply)

    def worker(self, service="workers", *options, **env):
        environment = self.model.environment | {"LOOPSTOP_URL": self.server.url} | env
        command = ("run", "--service", service, *options, "--", sys.executable, WORKER)
        return Worker(self._spawn(*command, env=environment))

    def requests(self, prompt):
        return sum(request.prompt == prompt for request in self.model.requests)

    def at_work(self, worker, prompt, **job):
        """Starts a slow job, and returns when it is in the middle of a call."""
        worker.start(prompt, **job)
        eventually(lambda: self.requests(prompt) == 2)
        return worker

    def command(self, *arguments, status=0):
        done = loopstop(*arguments, "--url", self.server.url)
        assert done.returncode == status, done.stderr
        return done.stdout

    def ask(self, *arguments, status=0):
        return json.loads(self.command(*arguments, "--json", status=status))

    def states(self, order):
        return {one["session"]: one["state"] for one in self.server.get(f"/orders/{order}/reach")["targets"]}

    def _reply(self, request):
        kind, _, rest = request.prompt.partition(" ")
        if kind == "Loop":
            return call("search", query="acme")
        if kind == "Slow" and request.step == 1:
            self.go[request.prompt].wait(170)
        if kind == "Slow" and request.step < 3:
            return call("search", page=request.step)
        if request.step == 0 and kind == "Fan":
            return Reply(calls=[Call("search", {"page": page}) for page in range(30)])
        if request.step == 0 and kind == "Delegate":
            return call("delegate", agent="helper", prompt=rest)
        if request.step == 0 and kind == "Outsource":
            return call("outsource", service="contractors", prompt=rest)
        return say(f"Done: {request.messages[-1]['content']}" if kind == "Delegate" else "Done.")
