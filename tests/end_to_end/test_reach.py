"""Whom an order reaches, and what is then known of them."""

import signal
import time

import pytest

from tests.processes import eventually, loopstop
from tests.traces import Agent, stamped

pytestmark = pytest.mark.fleet


def test_killing_a_sub_agent_leaves_its_parent_running(fleet, session_id):
    worker = fleet.worker().start("Delegate Slow down", session=session_id)
    eventually(lambda: fleet.requests("Slow down") == 2)
    order = fleet.ask("kill", session_id, "--agent", "helper", "--reason", "it is lost")["id"]
    eventually(lambda: fleet.states(order) == {session_id: "stopping"})
    fleet.go["Slow down"].set()
    assert (worker.outcome(), fleet.requests("Slow down")) == ("Done: The helper was stopped.", 2)
    eventually(lambda: fleet.states(order) == {session_id: "stopped"})


def test_an_order_on_a_version_reaches_its_sub_agents_in_other_services_and_spares_the_rest(fleet):
    def version(number):
        return {"OTEL_RESOURCE_ATTRIBUTES": f"service.version={number}"}

    bad, good = fleet.worker("shop", **version(2)), fleet.worker("shop", **version(1))
    bad.start("Outsource Slow bad", session="bad")
    good.start("Outsource Slow good", session="good")
    eventually(lambda: fleet.requests("Slow bad") == fleet.requests("Slow good") == 2)
    whom = ("--service", "shop", "--resource", "service.version=2")

    def reached():
        targets = fleet.server.get("/reach", service="shop", resource="service.version=2")["targets"]
        return [(one["session"], one["state"], one["services"]) for one in targets]

    eventually(lambda: reached() == [("bad", "working", ["contractors", "shop"])])
    assert "It would reach 1 session at work, 2 processes" in fleet.command("kill", *whom, "--dry-run")
    assert fleet.server.get("/orders") == []

    order = fleet.ask("kill", *whom, "--reason", "a bad deploy")["id"]
    eventually(lambda: len({one["process"] for one in fleet.server.acknowledged(order, "received")}) == 2)
    for event in fleet.go.values():
        event.set()
    assert [bad.outcome()[:20], bad.outcome()[:20]] == ["killed: a bad deploy"] * 2
    assert [good.outcome(), good.outcome()] == ["Done."] * 2
    assert (fleet.requests("Slow bad"), bad.do("Greet")[:6], good.do("Greet")) == (2, "killed", "Done.")


def test_waiting_counts_the_confirmed_and_names_the_others(fleet_under):
    fleet = fleet_under("")
    busy, frozen = fleet.worker("busy"), fleet.worker("frozen")
    fleet.at_work(busy, "Slow awaited", session="awaited", awaited=True)
    fleet.at_work(busy, "Slow blocking", session="blocking")
    fleet.at_work(frozen, "Slow frozen", session="frozen")
    fleet.server.send(Agent("foreign").loop(1).spans)
    eventually(lambda: fleet.server.get("/reach", all=True)["sessions"] == 4)
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        kill = ("kill", "--all", "--yes", "--reason", "a drill", "--wait", "--timeout", "0.3s")
        order = fleet.ask(*kill, status=1)["id"]
        expected = {"awaited": "stopped", "blocking": "stopping", "frozen": "unconfirmed"}
        eventually(lambda: fleet.states(order) == expected | {"foreign": "not_stoppable"})
        shown = fleet.command("orders", order)
    finally:
        frozen.process.send_signal(signal.SIGCONT)
    assert "1 of 4 confirmed stopped. 1 of 2 processes had the order." in shown
    assert [line.split()[0] for line in shown.splitlines()[3:6]] == ["foreign", "frozen", "blocking"]

    eventually(lambda: fleet.states(order)["frozen"] == "stopping")
    for event in fleet.go.values():
        event.set()
    eventually(lambda: fleet.server.get(f"/orders/{order}/reach")["confirmed"] == 3)
    fleet.server.stop()
    assert fleet.server.start().get(f"/orders/{order}/reach")["confirmed"] == 3


def test_waiting_ends_well_when_all_have_stopped(fleet, session_id):
    worker = fleet.at_work(fleet.worker(), "Slow down", user=session_id, session="a", awaited=True)
    eventually(lambda: fleet.server.get("/reach", user=session_id)["sessions"])
    shown = fleet.command("kill", "--user", session_id, "--reason", "fraud", "--wait", "--timeout", "60s")
    assert ("1 of 1 confirmed stopped" in shown, worker.outcome()[:13]) == (True, "killed: fraud")


def test_a_process_that_dies_before_it_confirms_is_not_taken_for_stopped(fleet, session_id):
    worker = fleet.at_work(fleet.worker(), "Slow down", session=session_id)
    order = fleet.server.kill(session=session_id)
    eventually(lambda: fleet.states(order) == {session_id: "stopping"})
    worker.process.kill()
    eventually(lambda: fleet.states(order) == {session_id: "unconfirmed"})


def test_a_restart_makes_nothing_look_stopped_that_was_not(fleet_under, spawn):
    fleet = fleet_under("")
    server, frozen, dying = fleet.server, fleet.worker(), fleet.worker()
    fleet.at_work(frozen, "Slow frozen", session="frozen", awaited=True)
    fleet.at_work(dying, "Slow dying", session="dying")
    server.send(Agent("foreign").loop(1).spans)
    eventually(lambda: server.get("/reach", all=True)["sessions"] == 3)
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        order = server.kill(all=True)
        eventually(lambda: server.get(f"/orders/{order}")["outstanding"])
        eventually(lambda: fleet.states(order)["dying"] == "stopping")
        server.stop(signal.SIGKILL)
        dying.process.kill()
        server.start()
        expected = {"foreign": "not_stoppable", "frozen": "unconfirmed", "dying": "unconfirmed"}
        assert fleet.states(order) == expected
    finally:
        frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: fleet.states(order) == expected | {"frozen": "stopped"})
    server.release(order)
    assert fleet.states(order) == expected | {"frozen": "stopped"}


def test_waiting_goes_on_through_a_restart(fleet_under, spawn):
    fleet = fleet_under("")
    worker = fleet.at_work(fleet.worker(), "Slow down", session="s")
    waiting = spawn(
        "kill", "s", "--reason", "a drill", "--wait", "--timeout", "2m", "--url", fleet.server.url
    )
    assert waiting.stdout.readline() == "Ordered a stop to session s.\n"
    (order,) = fleet.server.get("/orders")
    eventually(lambda: fleet.states(order["id"]) == {"s": "stopping"})
    fleet.server.stop(signal.SIGKILL)
    fleet.server.start()
    fleet.go["Slow down"].set()
    assert worker.outcome().startswith("killed: a drill")
    assert (waiting.wait(120), "1 of 1 confirmed stopped" in waiting.stdout.read()) == (0, True)


def test_spans_that_start_after_the_order_mark_a_session_as_still_running(server, session_id):
    def call_at(session, seconds_from_now):
        agent = Agent(session)
        agent.clock.now = time.time() + seconds_from_now
        return agent.loop(1).spans

    def targets():
        found = server.get(f"/orders/{order}/reach")["targets"]
        return {one["session"]: (one["state"], one["still_running"]) for one in found}

    order = server.kill(service=session_id)
    claim = {"order": order, "state": "stopped", "process": "p", "session": "foreign"}
    assert server.call("POST", "/api/v1/acknowledgements", json=[claim]).ok
    server.send(call_at("foreign", -30), service=session_id)
    server.send(stamped(call_at("ours", -30)), service=session_id)
    assert targets() == {"foreign": ("not_stoppable", False), "ours": ("unconfirmed", False)}
    server.send(call_at("foreign", 1), service=session_id)
    server.send(stamped(call_at("ours", 1)), service=session_id)
    assert targets() == {"foreign": ("not_stoppable", True), "ours": ("running", True)}


def test_another_sender_need_only_name_its_session_to_hear_of_an_order_on_its_service(server, session_id):
    server.send(Agent(session_id).loop(1).spans, service=session_id)
    order = server.kill(resource={"service.name": session_id})
    assert server.get("/check", session=session_id)["order"] == order
    assert server.get("/check", resource=f"service.name={session_id}")["order"] == order
    assert server.get("/check", session=session_id, service="another")["allow"]
    assert "was told to stop" in server.get(f"/orders/{order}/reach")["targets"][0]["detail"]


def test_a_users_place_is_freed_when_the_process_that_held_it_dies(fleet_under):
    fleet = fleet_under("budgets.user.sessions = 1")
    first, second = fleet.worker(), fleet.worker()
    fleet.at_work(first, "Slow first", session="first", user="ada")
    eventually(lambda: fleet.server.report("first").get("llm_calls"))
    second.start("Slow second", session="second", user="ada", awaited=True)
    assert second.outcome() == "killed: its user's budget of sessions at work is 1, and this is one more"

    first.process.kill()
    eventually(lambda: fleet.server.get("/reach", user="ada")["out_of_touch"])
    fleet.at_work(second, "Slow third", session="third", user="ada")
    eventually(lambda: fleet.server.report("third").get("tool_calls"))
    assert [order["match"]["session"] for order in fleet.server.get("/orders")] == ["second"]


def test_what_one_agents_token_forges_stops_no_holder_of_another(fleet_under):
    secrets = {name: f"the-secret-of-{name}" for name in ("honest", "forger", "on-call")}
    agents = ",".join(f"{name}:{secrets[name]}" for name in ("honest", "forger"))
    tokens = {"LOOPSTOP_AGENT_TOKENS": agents, "LOOPSTOP_TOKEN": secrets["on-call"]}
    fleet = fleet_under("budgets.session.steps = 6\nbreaker = { kills = 1, share = 0 }", env=tokens)
    worker = fleet.at_work(fleet.worker(LOOPSTOP_TOKEN=secrets["honest"]), "Slow down", session="victim")

    forged = Agent("victim", name="workers")
    forged.clock.now = time.time()
    fleet.server.http.headers["Authorization"] = f"Bearer {secrets['forger']}"
    fleet.server.send(stamped(forged.prompt("Go.").edit_and_test(5).spans), service="workers")
    assert not fleet.server.get("/check", session="victim")["allow"]
    fleet.server.http.headers["Authorization"] = f"Bearer {secrets['on-call']}"
    assert {order["effect"] for order in fleet.server.get("/orders")} == {"kill", "block"}

    fleet.go["Slow down"].set()
    assert worker.outcome() == "Done."
    eventually(lambda: fleet.server.report("victim")["llm_calls"] == 14)
    assert {order["token"] for order in fleet.server.get("/orders")} == {"forger"}
    assert worker.do("Greet", session="new") == "Done."
    as_forger = {"LOOPSTOP_TOKEN": secrets["forger"], "LOOPSTOP_URL": fleet.server.url}
    assert loopstop("kill", "victim", "--reason", "spite", env=as_forger).returncode == 1
