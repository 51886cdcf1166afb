import os
import secrets
import signal
import subprocess
import time
from contextlib import ExitStack

import pytest
from hypothesis import settings

import loopstop
from loopstop.testing import ScriptedModel
from loopstop_detection import replay
from loopstop_detection.dialects import read_step
from loopstop_detection.ordering import UNSTAMPED_WAIT
from loopstop_processor.otlp.files import read_file
from tests.processes import LOOPSTOP, Server
from tests.traces import DEFAULT

_SETTINGS = ("ANTHROPIC_", "LOOPSTOP_", "OPENAI_API_", "OPENAI_BASE_", "OTEL_")

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_environment():
    """No test reaches a server that it did not start, or hides a fault of the library."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_SETTINGS) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("LOOPSTOP_URL", "off")
        patch.setenv("LOOPSTOP_RAISE_FAULTS", "1")
        yield


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    # One test's kills must not block the next test's sessions.
    (folder / "policy.toml").write_text('breaker.kills = "off"')
    running = Server(folder, "--policy", folder / "policy.toml").start()
    yield running
    assert running.stop() == 0


@pytest.fixture
def server(_shared_server, request):
    """A server that other tests use too. Orders left standing are released."""

    def release_all():
        for order in _shared_server.get("/orders"):
            _shared_server.release(order["id"])

    module, left_at = getattr(_shared_server, "last_use", (request.module, 0))
    if module is not request.module:
        # Another file's last spans may still be waiting to be judged, and then bring orders.
        time.sleep(max(0, left_at + 2 * UNSTAMPED_WAIT - time.monotonic()))
    release_all()
    yield _shared_server
    release_all()
    _shared_server.last_use = request.module, time.monotonic()


@pytest.fixture
def own_server(tmp_path):
    """Starts a server for this test alone."""
    servers = []

    def start(*options, env=None):
        servers.append(Server(tmp_path, *options, env=env))
        return servers[-1].start()

    yield start
    for running in servers:
        if running.process.poll() is None:
            running.stop()


@pytest.fixture(scope="session", params=["embedded", pytest.param("http", marks=pytest.mark.store)])
def new_database(request, tmp_path_factory):
    """Gives an empty database for a block: in this process, and then on a server."""
    # Frameworks' environments have no ClickHouse.
    from tests import databases

    with databases.source(request.param, tmp_path_factory) as new:
        yield new


@pytest.fixture
def session_id():
    return f"session-{secrets.token_hex(4)}"


@pytest.fixture
def scripted():
    with ExitStack() as stack:
        yield lambda script: stack.enter_context(ScriptedModel(script))


@pytest.fixture
def spawn():
    """Starts a `loopstop` command in the background."""
    processes = []

    def start(*arguments, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*LOOPSTOP, *map(str, arguments)]
        processes.append(
            subprocess.Popen(command, env=os.environ | (env or {}), text=True, **pipes, **options)
        )
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            process.terminate()
            process.wait(30)


@pytest.fixture
def recorded_steps(tmp_path):
    """Starts Loopstop afresh. Calling the fixture flushes the recording, and gives its steps."""
    path = tmp_path / "trace.pb"
    loopstop.init(record=path, service="tests")

    def steps():
        loopstop.init(service="tests")
        return [read_step(received.span) for received in read_file(path, pytest.fail).spans]

    yield steps
    loopstop.init(service="tests")


@pytest.fixture
def recorded(recorded_steps):
    """The same, giving reports."""
    return lambda: list(replay.analyze(recorded_steps(), DEFAULT))
