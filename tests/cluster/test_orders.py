"""Orders, the audit log and the policy, given at one node and asked of another."""

import secrets
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request

from tests.api.test_alerts import SECRET
from tests.processes import Server, eventually, serving
from tests.traces import Agent, stamped

PUSHED = 'breaker.kills = "off"\nbudgets.run.steps = 777\n'


def standing(node):
    return {order["id"] for order in node.get("/orders")}


def try_kill(node, **match):
    return node.call("POST", "/api/v1/kills", json={"match": match, "reason": "a test"})


def push(node, text):
    response = node.call("PUT", "/api/v1/policy", json={"text": text, "reason": "a test"})
    assert response.status_code == 200, response.text
    return response.json()["version"]


def policy(node):
    current = node.get("/policy")
    return current["version"], current["text"]


def test_an_order_at_one_node_stops_an_agent_at_another_until_it_is_released(cluster, fleet_on, session_id):
    first, second = cluster.nodes
    fleet = fleet_on(second)
    worker = fleet.at_work(fleet.worker(), "Slow job", session=session_id, awaited=True)
    order = first.kill("wrong customer", session=session_id)
    assert worker.outcome() == "killed: wrong customer (ordered by api)"
    eventually(lambda: first.acknowledged(order, "stopped"))
    first.release(order)
    eventually(lambda: worker.do("Quick job", session=session_id) == "Done.")


def test_an_order_can_be_lifted_at_once_at_another_node_and_racing_releases_make_one(cluster):
    first, second = cluster.nodes
    orders = []
    with ThreadPoolExecutor(2) as threads:
        for number in range(20):
            orders.append(first.kill(user=f"user {number}"))
            list(threads.map(Server.release, (second, first), orders[-1:] * 2))
    eventually(lambda: first.get("/audit", limit=40) == second.get("/audit", limit=40))
    entries = [(one["action"], one["order"]["id"]) for one in reversed(second.get("/audit", limit=40))]
    assert entries == [(action, order) for order in orders for action in ("kill", "release")]


def test_more_acknowledgements_than_one_message_holds_are_kept(cluster):
    first, second = cluster.nodes
    order = first.kill(user="many")
    names = [secrets.token_hex(3000) for _ in range(500)]
    words = [{"order": order, "state": "stopped", "process": "p", "session": name} for name in names]
    assert first.call("POST", "/api/v1/acknowledgements", json=words).status_code == 204
    eventually(lambda: [one["session"] for one in second.acknowledged(order, "stopped")] == names)


def test_each_node_shows_a_notice_and_only_one_sends_it(own_cluster, session_id):
    sent = []
    app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False})

    @app.post("/")
    async def receive(request: Request):
        sent.extend((await request.json())["data"])

    with serving(app) as url:
        cluster = own_cluster(env={"LOOPSTOP_WEBHOOK_URL": url, "LOOPSTOP_WEBHOOK_SECRET": SECRET})
        first, second = cluster.nodes
        second.release(first.kill(user="someone"))
        push(first, PUSHED)
        second.send(stamped(Agent(session_id).prompt("Go.").loop(5).spans))
        for node in cluster.nodes:
            eventually(lambda node=node: len(node.get("/notices")) >= 4)
            assert sorted(one["type"] for one in node.get("/notices")) == [
                "kill",
                "policy",
                "release",
                "stop",
            ]
        shown = sorted(one["id"] for one in first.get("/notices"))
        eventually(lambda: len(sent) >= 4)
        cluster.close()
    assert sorted(one["id"] for one in sent) == shown


def test_orders_and_the_policy_outlast_nodes_a_leader_and_all_of_nats(own_cluster, fleet_on):
    cluster = own_cluster()
    first, second = cluster.nodes
    assert [policy(node)[0] for node in cluster.nodes] == [1, 1]
    assert push(first, PUSHED) == 2
    given = {first.kill(user="before")}

    first.stop(signal.SIGKILL)
    shutil.rmtree(first.data)
    given.add(second.kill(user="meanwhile"))
    first.start()
    assert (standing(first), policy(first)) == (given, (2, PUSHED))

    leader = cluster.nats.leader("KV_loopstop_control")
    cluster.nats.kill(leader)
    refused = 0
    while len(given) < 12:
        response = try_kill(cluster.nodes[len(given) % 2], user="during an election")
        given |= {response.json()["id"]} if response.ok else set()
        refused += not response.ok
    eventually(lambda: standing(first) == standing(second) >= given)
    given = standing(first)
    assert len(given) <= 12 + refused

    for name in set(cluster.nats.processes) - {leader}:
        cluster.nats.kill(name)
    refusal = try_kill(first, all=True)
    assert (refusal.status_code, "NATS" in refusal.text) == (503, True)
    assert second.call("DELETE", f"/api/v1/orders/{min(given)}").status_code == 503
    assert not second.get("/check", user="before")["allow"]
    assert (
        fleet_on(second).worker().do("Quick job", session="s", user="before")
        == "killed: a test (ordered by api)"
    )

    for name in cluster.nats.processes:
        shutil.rmtree(cluster.nats.folder / name)
        cluster.nats.start(name)
    eventually(lambda: try_kill(first, user="afterwards").ok)
    eventually(lambda: not second.get("/check", user="afterwards")["allow"])
    third = cluster.add_node()
    assert (standing(third) > given, policy(third)) == (True, (2, PUSHED))


def test_nodes_give_back_what_nats_has_lost_of_late(own_cluster, tmp_path):
    cluster = own_cluster(nodes=1)
    nats, node = cluster.nats, cluster.nodes[0]

    def while_nats_is_down(change):
        for name in nats.processes:
            nats.processes[name].terminate()
            nats.processes[name].wait()
        for name in nats.processes:
            change(nats.folder / name, tmp_path / name)
            nats.start(name)

    def restore(store, backup):
        shutil.rmtree(store)
        shutil.copytree(backup, store)

    while_nats_is_down(shutil.copytree)
    lost = eventually(
        lambda: (response := try_kill(node, user="since the backup")).ok and response.json()["id"]
    )
    node.stop()
    while_nats_is_down(restore)
    other = cluster.add_node()
    given = {other.kill(user=f"user {number}") for number in range(5)}
    node.start()
    eventually(lambda: standing(node) == standing(other) >= given | {lost})


def test_a_server_that_becomes_a_node_brings_its_orders_audit_log_and_policy(own_cluster, own_server):
    cluster = own_cluster(nodes=1)
    alone = own_server("--policy", cluster.policy)
    kept, lifted = alone.kill(user="kept"), alone.kill(user="lifted")
    alone.release(lifted)
    push(alone, PUSHED)
    before = alone.get("/audit")
    alone.stop()
    alone.options = cluster.nodes[0].options
    alone.start()
    for node in (alone, cluster.nodes[0]):
        eventually(lambda node=node: policy(node) == (2, PUSHED))
        assert (standing(node), node.get("/audit")) == ({kept}, before)

    cluster.policy.write_text(edited := PUSHED.replace("777", "888"))
    eventually(lambda: policy(alone) == policy(cluster.nodes[0]) == (3, edited))
    push(alone, PUSHED)
    alone.stop()
    assert policy(alone.start()) == policy(cluster.add_node()) == (4, PUSHED)
