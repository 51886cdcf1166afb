import asyncio
import os
import secrets
import signal
import subprocess
import threading

import pytest

import loopstop
from loopstop._internal import lifecycle, link
from loopstop._internal.guards import quota_line
from tests.instrumentation.guards.test_rate_limits import HOUR, refusals
from tests.processes import eventually, free_port, python

pytestmark = pytest.mark.fleet

# Makes as many calls as each line of its input says, and prints how many ran.
WORKER = """
    import asyncio, sys
    import loopstop
    from loopstop._internal import link
    from loopstop._internal.guards import quota_line

    # On a busy machine, a slow answer must not pass for an outage.
    link.FIRST_WAIT_SECONDS = quota_line.ANSWER_SECONDS = 60
    name, session, kind = sys.argv[1:]
    loopstop.init()

    async def fetch(page):
        return page

    tool = loopstop.tool(name=name)(fetch if kind == "async" else lambda page: page)

    async def try_once(page):
        try:
            await tool(page) if kind == "async" else tool(page)
        except loopstop.RateLimited:
            return False
        return True

    async def ran(times):
        return sum(await asyncio.gather(*map(try_once, range(times))))

    with loopstop.session(session):
        for line in sys.stdin:
            print(asyncio.run(ran(int(line))), flush=True)
"""


@pytest.fixture
def name():
    return f"tool_{secrets.token_hex(4)}"


@pytest.fixture
def worker(name, tmp_path):
    policy, processes = tmp_path / "shared.toml", []
    limit = f'calls = 30, seconds = {HOUR}, action = "raise", shared = true'
    policy.write_text(f'detectors.refusals.action = "off"\ntools.{name}.rate_limit = {{ {limit} }}')

    def start(server, kind="sync"):
        command = [*python(WORKER), name, f"{name}-{len(processes)}", kind]
        env = os.environ | {"LOOPSTOP_URL": server.url, "LOOPSTOP_POLICY": str(policy)}
        processes.append(
            subprocess.Popen(command, env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.communicate(timeout=60)
    assert {process.returncode for process in processes} == {0}


@pytest.fixture
def connect(monkeypatch):
    def to(server, **settings):
        monkeypatch.setattr(link, "FIRST_WAIT_SECONDS", 60)
        monkeypatch.setattr(quota_line, "ANSWER_SECONDS", 60)
        loopstop.init(url=server.url, service="tests", **settings)

    yield to
    loopstop.init(service="tests")


def calls(times, *workers):
    for one in workers:
        print(times, file=one.stdin, flush=True)
    return [int(one.stdout.readline()) for one in workers]


def test_a_loop_leaves_room_for_other_processes_and_the_total_holds(server, worker):
    loop, *others = worker(server), worker(server, "async"), worker(server)
    assert calls(200, loop) == [24]
    assert calls(2, *others) == [2, 2]
    assert sum(calls(50, loop, *others)) == 1


def test_without_its_server_a_process_keeps_to_its_share(own_server, worker):
    server = own_server()
    first, second = worker(server), worker(server, "async")
    assert [calls(2, one) for one in (first, second, first)] == [[2], [2], [2]]
    server.stop(signal.SIGKILL)
    assert calls(50, first, second) == [15 - 4, 15 - 2]


@pytest.mark.parametrize(("policy", "allowed"), [("", 10), ("rate_limit.local_calls = 3", 3)])
def test_a_process_that_never_reached_a_server_has_local_calls_or_the_whole_limit(tmp_path, policy, allowed):
    (tmp_path / "policy.toml").write_text(policy)
    loopstop.init(url=f"http://127.0.0.1:{free_port()}", policy=tmp_path / "policy.toml")
    search = loopstop.tool(max_calls=10, per_seconds=HOUR, on_limit="raise", shared=True)(lambda n: n)
    assert refusals(search, 12) == 12 - allowed
    loopstop.init(service="tests")


def test_a_hung_server_costs_one_wait_that_leaves_the_loop_free(own_server, connect, monkeypatch):
    server, waits = own_server(), []
    connect(server)

    @loopstop.tool(max_calls=10_000, per_seconds=HOUR, shared=True)
    async def fetch(page):
        return page

    async def work(pages):
        for page in pages:
            # This runs before the call is over only if the call waits, and leaves the loop free meanwhile.
            soon = asyncio.get_running_loop().call_soon(waits.append, page)
            await fetch(page)
            soon.cancel()

    asyncio.run(work(["up"]))
    monkeypatch.setattr(quota_line, "ANSWER_SECONDS", 0.2)
    server.process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(server.process.pid, os.WUNTRACED)
        asyncio.run(work(range(50)))
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert waits == ["up", 0]
    monkeypatch.setattr(quota_line, "ANSWER_SECONDS", 60)
    eventually(lambda: asyncio.run(work(["back"])) or waits[-1] == "back")


def test_a_call_waits_for_the_turn_that_the_server_gives_and_counts_once(server, connect, name, session_id):
    connect(server)
    search = loopstop.tool(name=name, max_calls=1, per_seconds=0.1, shared=True)(lambda n: n)
    with loopstop.session(session_id):
        assert [search(n) for n in range(4)] == [0, 1, 2, 3]
    lifecycle.runtime().close()
    eventually(lambda: server.report(session_id).get("tool_calls") == 4)
    assert server.report(session_id)["interventions"]["calls_refused"] == 0


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_kill_ends_the_wait_for_a_quota_that_others_have_used(server, connect, name, session_id, kind):
    taken = {"tool": name, "calls": 1, "seconds": HOUR, "session": "another", "process": "another"}
    assert server.call("POST", "/api/v1/quotas", json=[taken]).json() == [{"retry_after": 0, "processes": 1}]
    connect(server)

    async def fetch():
        pytest.fail("it ran")

    def kill_once_it_has_asked():
        eventually(lambda: server.call("POST", "/api/v1/quotas", json=[taken]).json()[0]["processes"] == 2)
        server.kill(session=session_id)

    limited = loopstop.tool(name=name, max_calls=1, per_seconds=HOUR, shared=True)
    work = limited(lambda: pytest.fail("it ran")) if kind == "sync" else lambda: asyncio.run(limited(fetch)())
    operator = threading.Thread(target=kill_once_it_has_asked)
    operator.start()
    with pytest.raises(loopstop.AgentKilled), loopstop.session(session_id):
        work()
    operator.join()


@pytest.mark.parametrize(
    "fault",
    [
        f'"seconds": {10**400}',
        '"calls": 0',
        '"seconds": NaN',
        '"seconds": 1e999',
        '"tool": "\\ud800"',
        f'"session": "{"s" * 257}"',
    ],
    ids=lambda fault: fault[:16],
)
def test_a_request_that_makes_no_sense_is_refused(server, fault):
    body = f'[{{"tool": "t", "calls": 1, "seconds": 1, "session": "s", "process": "p", {fault}}}]'
    response = server.export(body, "application/json", "/api/v1/quotas")
    assert (response.status_code, fault.split('"')[1] in response.json()["detail"]) == (422, True)
