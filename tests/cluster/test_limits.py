"""Breakers, spend, sessions per user and rate limits, counted across nodes and past the loss of one."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.cluster.machines import Cluster
from tests.processes import eventually
from tests.traces import Agent, stamped

POLICY = """
breaker.kills = "off"
services.jobs.breaker = { kills = 4, cooldown_seconds = 600 }
services.tried.breaker = { kills = 1, share = 0, cooldown_seconds = 0.5 }
services.shop.budgets.user.tokens_per_hour = 10_000
services.desk.budgets.user.sessions = 1
"""
LOOPED = "killed: search ran 5 times with the same arguments and result"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"), policy=POLICY)) as running:
        yield running


def orders(node, service, effect):
    return [
        one for one in node.get("/orders") if (one["match"]["service"], one["effect"]) == (service, effect)
    ]


def audited(node, service):
    entries = [
        one for one in node.get("/audit") if one["order"] and one["order"]["match"]["service"] == service
    ]
    return [one["action"] for one in reversed(entries)]


def agent_of(user, session, at):
    agent = Agent(session)
    agent.clock.now, agent.extra = at, {"user.id": user}
    return agent.prompt("Go.")


def spend(node, user, session, tokens):
    agent = agent_of(user, session, time.time() - 5)
    agent.reply("Done.", tokens=tokens - 10)
    node.send(stamped(agent.spans), service="shop")
    eventually(lambda: node.report(session))


def turns(node, tool, count):
    """Whether each may run. It is empty while no node counts."""
    asked = [
        {"tool": tool, "calls": 10, "seconds": 600, "session": f"{node.port}-{n}", "process": "p"}
        for n in range(count)
    ]
    response = node.call("POST", "/api/v1/quotas", json=asked)
    assert response.status_code in (200, 503)
    return [answer["retry_after"] == 0 for answer in response.json()] if response.ok else []


def test_a_breaker_has_one_trial_for_all_nodes_and_opens_again_or_closes_once(cluster, fleet_on):
    first, second = cluster.nodes
    here, there = fleet_on(first), fleet_on(second)
    near, far = here.worker("tried"), there.worker("tried")
    assert (far.do("Greet"), near.do("Loop")) == ("Done.", LOOPED)

    def held():
        (order,) = eventually(lambda: len(found := orders(first, "tried", "block")) == 1 and found)
        eventually(lambda: len({one["process"] for one in first.acknowledged(order["id"], "received")}) == 2)
        return order

    opened = held()
    eventually(lambda: far.do("Loop again") == LOOPED)
    eventually(lambda: opened["id"] not in [order["id"] for order in first.get("/orders")])
    assert held()["reason"].endswith("its trial was killed too")

    def admitted():
        def ask(number):
            asked = {"session": f"rival {number}", "service": "tried", "agent": opened["match"]["agent"]}
            return cluster.nodes[number % 2].get("/check", **asked)["allow"]

        with ThreadPoolExecutor(8) as threads:
            return sum(threads.map(ask, range(8)))

    assert eventually(admitted) == 1
    eventually(lambda: not orders(second, "tried", "block") and near.do("Greet") == "Done.")
    assert audited(second, "tried") == ["block", "trial", "block", "release", "trial", "release"]


def test_a_users_sessions_at_work_are_counted_together_but_those_in_turn_are_not(cluster):
    first = cluster.nodes[0]
    began = time.time() - 30
    in_turn = [agent_of("ben", f"turn {n}", began + 3 * n).step("read", {"n": n}, "ok") for n in range(8)]
    for number, agent in enumerate(in_turn):
        cluster.nodes[number % 2].send(stamped(agent.spans), service="desk")
    eventually(lambda: all(first.report(agent.session) for agent in in_turn))

    together = [agent_of("ada", f"together {n}", 0) for n in range(4)]

    def stopped():
        for number, agent in enumerate(together):
            agent.clock.now, sent = time.time() - 1, len(agent.spans)
            agent.step("read", {"page": sent}, f"page {sent}")
            cluster.nodes[number % 2].send(stamped(agent.spans)[sent:], service="desk")
        time.sleep(0.2)  # The pace of their steps.
        return {
            one["match"]["session"]
            for one in first.get("/kills")
            if one["detector"] == "budget_user_sessions"
        }

    assert eventually(lambda: len(found := stopped()) >= 3 and found) == {f"together {n}" for n in (1, 2, 3)}


def test_what_was_counted_outlasts_every_node_that_counted_it(cluster, fleet_on):
    first, second = cluster.nodes
    workers = [fleet_on(node).worker("jobs") for node in cluster.nodes]
    assert [workers[number % 2].do(f"Loop {word}") for number, word in enumerate("abc")] == [LOOPED] * 3
    for number in range(6):
        spend(cluster.nodes[number % 2], "ada", f"ada {number}", 1500)
    assert eventually(lambda: turns(first, "search", 3)) + turns(second, "search", 3) == [True] * 6
    eventually(lambda: sum(order["detector"] == "repeat" for order in first.get("/kills")) >= 3)
    assert audited(first, "jobs") == audited(first, "shop") == []

    third = cluster.add_node()
    first.stop(signal.SIGKILL)
    second.stop(signal.SIGKILL)
    fourth = cluster.add_node()
    assert (
        eventually(lambda: turns(third, "search", 2)) + turns(fourth, "search", 4) == [True] * 4 + [False] * 2
    )
    fleet = fleet_on(fourth)
    worker = fleet.worker("jobs")
    assert worker.do("Loop d") == LOOPED
    (block,) = eventually(lambda: orders(third, "jobs", "block"))
    assert block["reason"].endswith("4 of its 4 runs in the last 300 s were killed")

    spend(third, "ada", "ada 6", 1500)
    (order,) = eventually(lambda: orders(fourth, "shop", "kill"))
    assert "used up its budget" in fleet.worker("shop").do("Greet", session="ada 7", user="ada")
    fourth.release(order["id"])
    eventually(lambda: not orders(third, "shop", "kill"))
    for number in range(8, 14):
        spend((third, fourth)[number % 2], "ada", f"ada {number}", 1500)
    fifth = cluster.add_node()
    assert audited(fifth, "shop") == ["kill", "release"]
    spend(fifth, "ada", "ada 14", 1500)
    eventually(lambda: audited(third, "shop") == ["kill", "release", "kill"])
    assert audited(third, "jobs") == ["block"]
