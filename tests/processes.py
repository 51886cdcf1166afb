"""Runs Loopstop's commands, and agents under them, as real processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import tomllib
from contextlib import contextmanager
from pathlib import Path

import requests
import uvicorn

from tests import traces

ROOT = Path(__file__).parent.parent
_BUILD = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
PACKAGES = _BUILD["targets"]["wheel"]["packages"]
LOOPSTOP = [sys.executable, "-m", "loopstop_cli"]
# A framework's environment has the plain install, and borrows the server from another.
SERVER = [os.environ.get("SERVER_PYTHON") or sys.executable, "-m", "loopstop_cli"]
AGENT = [sys.executable, str(ROOT / "examples" / "agent.py")]
SENTENCE = "Loopstop stopped this agent: search_web ran 5 times with the same arguments and result."


def loopstop(*arguments, env=None, **options):
    return subprocess.run(
        [*LOOPSTOP, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


def analyzed(*arguments):
    done = loopstop("analyze", "--format", "jsonl", *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return [json.loads(line) for line in done.stdout.splitlines()]


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def complaint(done):
    """The one line with which a command failed."""
    assert done.returncode != 0
    (line,) = done.stderr.splitlines()
    assert line.startswith("loopstop: ")
    return line


def eventually(condition):
    """Waits for a true value. The time allowed is a guard against hanging, not a target."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(app):
    """Serves an ASGI app from this process, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(60)


class Server:
    def __init__(self, folder, *options, env=None):
        self.data, self.log = folder / "data", folder / "server.log"
        self.options, self.env, self.port = options, env or {}, 0
        self.http = requests.Session()
        self.http.trust_env = False

    def start(self):
        """Starts it, on the same port and data as before if it has run already."""
        command = ["serve", "--port", self.port, "--grpc-port", 0, "--data", self.data, *self.options]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*SERVER, *map(str, command)],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | self.env,
            )
        announced = self.process.stdout.readline() + self.process.stdout.readline()
        assert "listening" in announced, self.log.read_text()
        self.port, self.grpc_port = map(int, re.findall(r"127\.0\.0\.1:(\d+)", announced))
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.communicate(timeout=60)
        self.http.close()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()
        return self.process.returncode

    def call(self, method, path, **options):
        return self.http.request(method, self.url + path, timeout=60, **options)

    def get(self, path, **params):
        response = self.call("GET", f"/api/v1{path}", params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def export(self, body, media_type="application/x-protobuf", path="/v1/traces", **headers):
        return self.call("POST", path, data=body, headers={"Content-Type": media_type, **headers})

    def send(self, spans, **options):
        assert self.export(traces.protobuf(spans, **options)).status_code == 200

    def report(self, session):
        """The session's report, or an empty one while none of it is stored."""
        response = self.call("GET", f"/api/v1/sessions/{requests.utils.quote(session, safe='')}")
        assert response.status_code in (200, 404), response.text
        return response.json() if response.ok else {}

    def metric(self, name):
        lines = self.call("GET", "/metrics").text.splitlines()
        (value,) = (line.split()[-1] for line in lines if line.startswith(f"loopstop_{name} "))
        return float(value)

    def kill(self, reason="a test", **match):
        response = self.call("POST", "/api/v1/kills", json={"match": match, "reason": reason})
        assert response.status_code == 200, response.text
        return response.json()["id"]

    def release(self, order):
        assert self.call("DELETE", f"/api/v1/orders/{order}").status_code == 200

    def acknowledged(self, order, state):
        return [one for one in self.get(f"/orders/{order}")["acknowledgements"] if one["state"] == state]
