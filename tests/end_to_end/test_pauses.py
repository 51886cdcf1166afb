import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai import AsyncOpenAI

import loopstop
from loopstop.testing import say
from tests.instrumentation.conftest import HandWrittenAgent
from tests.processes import eventually
from tests.traces import Agent

pytestmark = pytest.mark.fleet

FAN_OUT = 'detectors.fan_out = { action = "pause", calls = 20 }\n'


def waiting(server):
    """The one order that stands, once an agent is waiting on it."""
    (order,) = eventually(lambda: server.get("/orders"))
    eventually(lambda: server.acknowledged(order["id"], "waiting"))
    return order["id"]


@pytest.fixture
def fanning_out(fleet, tmp_path):
    """A worker whose own policy pauses what the server's only warns of."""

    def start(more="", **job):
        (tmp_path / "own.toml").write_text(FAN_OUT + more)
        return fleet.worker("workers", "--policy", tmp_path / "own.toml").start("Fan out", **job)

    return start


@pytest.mark.parametrize("awaited", [False, True])
def test_a_fan_out_waits_for_a_person_while_other_work_goes_on(fleet, fanning_out, awaited):
    worker = fanning_out(awaited=awaited)
    order = waiting(fleet.server)
    assert (worker.do("Greet"), fleet.requests("Fan out")) == ("Done.", 1)
    assert "1 of 1 confirmed paused" in fleet.command("orders", order)
    fleet.command("approve", order, "--reason", "it is the monthly run")
    assert (worker.outcome(), fleet.server.get("/orders")) == ("Done.", [])
    (entry,) = fleet.ask("audit", "--limit", 1)
    assert (entry["action"], entry["reason"]) == ("approve", "it is the monthly run")
    assert f"loopstop approve {order}" in worker.process.communicate(timeout=60)[1]


def test_a_paused_session_can_be_killed(fleet, fanning_out, session_id):
    worker = fanning_out(session=session_id)
    waiting(fleet.server)
    fleet.server.kill("too large", session=session_id)
    assert (worker.outcome()[:17], fleet.requests("Fan out")) == ("killed: too large", 1)


@pytest.mark.parametrize(
    ("then", "outcome"),
    [
        ("kill", "killed: one reply asked for 30 tool calls, and its pause was not approved in time"),
        ("resume", "Done."),
    ],
)
def test_a_pause_that_nobody_answers_ends_as_the_policy_says(fanning_out, then, outcome):
    assert fanning_out(f'pause = {{ seconds = 0.5, then = "{then}" }}').outcome() == outcome


def test_a_pause_outlasts_a_restart_and_its_approval_holds_though_the_finding_recurs(fleet_under):
    fleet = fleet_under('budgets = { action = "pause", run.steps = 1 }')
    fleet.go["Slow down"].set()
    worker = fleet.worker().start("Slow down", session="s")
    order = waiting(fleet.server)
    fleet.server.stop(signal.SIGKILL)
    assert (waiting(fleet.server.start()), fleet.requests("Slow down")) == (order, 1)
    assert fleet.server.call("POST", f"/api/v1/pauses/{order}/approval").json()["state"] == "released"
    assert worker.outcome() == "Done."
    eventually(lambda: fleet.server.report("s").get("llm_calls") == 4)
    assert fleet.server.get("/orders") == []


def test_an_operators_pause_is_watched_and_holds_new_work_until_approved(fleet, spawn, session_id):
    watch = spawn("watch", "--last", 1, "--json", "--url", fleet.server.url)
    order = fleet.ask("pause", "--service", session_id, "--reason", "the ledger is being mended")["id"]
    notices = (notice for notice in map(json.loads, watch.stdout) if order in notice["link"])
    assert next(notices)["command"] == f"loopstop approve {order}"
    worker = fleet.worker(session_id).start("Greet")
    assert (waiting(fleet.server), fleet.model.requests) == (order, [])
    fleet.command("approve", order)
    assert (worker.outcome(), next(notices)["type"]) == ("Done.", "approve")
    watch.send_signal(signal.SIGINT)
    assert (watch.wait(60), watch.stderr.read()) == (0, "")


def test_another_sender_is_told_to_ask_again_until_the_time_is_up(fleet_under):
    server = fleet_under(FAN_OUT).server
    agent = Agent("foreign").prompt("Go.")
    agent.reply(calls=[("search", {"page": page}) for page in range(30)])
    server.send(agent.spans)
    eventually(lambda: server.get("/check", session="foreign")["retry_after"])
    assert not server.get("/check", session="foreign")["allow"]
    server.call("POST", "/api/v1/pauses", json={"match": {"user": "ada"}, "reason": "x", "seconds": 0.01})
    eventually(lambda: not server.get("/check", user="ada")["retry_after"])
    assert not server.get("/check", user="ada")["allow"]


def test_a_pause_never_holds_up_an_event_loop(server, scripted, session_id, recorded):
    model = scripted([say("Hello.")])
    body = {"match": {"session": session_id}, "reason": "wait"}
    order = server.call("POST", "/api/v1/pauses", json=body).json()["id"]
    loopstop.init(url=server.url)

    async def host():
        client = AsyncOpenAI(base_url=model.url, api_key="scripted")
        with loopstop.session(session_id):
            messages = [{"role": "user", "content": "Hello?"}]
            asks = [
                asyncio.create_task(client.chat.completions.create(model="m", messages=messages))
                for _ in "ab"
            ]
            await asyncio.to_thread(waiting, server)
            with pytest.raises(loopstop.AgentKilled, match="cannot wait without blocking an event loop"):
                HandWrittenAgent(model).ask()
        asks[0].cancel()
        assert model.requests == []
        server.release(order)
        return await asyncio.gather(*asks, return_exceptions=True)

    cancelled, answered = asyncio.run(host())
    assert (type(cancelled), answered.choices[0].message.content) == (asyncio.CancelledError, "Hello.")


@pytest.mark.parametrize("awaited", [False, True])
def test_a_pause_holds_a_tool_that_is_waiting_for_its_turn(server, session_id, recorded, awaited):
    loopstop.init(url=server.url)
    runs = []

    async def search_async():
        runs.append(None)

    search = loopstop.tool(max_calls=1, per_seconds=1)(search_async if awaited else lambda: runs.append(None))

    def work():
        with loopstop.session(session_id):
            for _ in range(3):
                asyncio.run(search()) if awaited else search()

    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        eventually(lambda: runs)
        server.call("POST", "/api/v1/pauses", json={"match": {"session": session_id}, "reason": "wait"})
        eventually(lambda: server.acknowledged(server.get("/orders")[0]["id"], "received"))
        before = len(runs)
        order = waiting(server)
        assert len(runs) == before < 3
        server.release(order)
    assert (working.result(), len(runs)) == (None, 3)
