"""Whom an order reaches and who has stopped, asked of a node that has seen nothing of them."""

import signal
import time

from tests.processes import eventually, loopstop
from tests.traces import Agent


def at_work(session):
    agent = Agent(session)
    agent.clock.now = time.time() - 60
    return agent.prompt("Go.")


def states(reach):
    return {target["session"]: target["state"] for target in reach["targets"]}


def test_a_kill_is_previewed_and_confirmed_at_a_node_that_its_agent_is_not_connected_to(
    cluster, fleet_on, session_id
):
    first, second = cluster.nodes
    fleet = fleet_on(second)
    worker = fleet.at_work(fleet.worker(session_id), "Slow job", session=session_id, awaited=True)
    eventually(lambda: states(first.get("/reach", service=session_id)) == {session_id: "working"})
    assert session_id in [holder["service"] for holder in first.get("/policy")["holders"]]
    done = loopstop("kill", session_id, "--reason", "a drill", "--wait", "--url", first.url)
    assert (done.returncode, "1 of 1 confirmed stopped" in done.stdout) == (0, True), done.stdout
    assert worker.outcome().startswith("killed: a drill")


def test_every_node_knows_what_the_spans_of_other_senders_show(cluster, session_id):
    first, second = cluster.nodes
    agents = [at_work(f"{session_id}-{number}").loop(3) for number in range(8)]
    for number, agent in enumerate(agents):
        cluster.nodes[number % 2].send(agent.spans, service=session_id)
    names = [agent.session for agent in agents]
    for node in cluster.nodes:
        eventually(lambda node=node: sorted(states(node.get("/reach", service=session_id))) == names)
        eventually(
            lambda node=node: (
                [bool(one["tension"]) for one in node.get("/sessions", service=session_id)] == [True] * 8
            )
        )
        page = node.call("GET", "/").text
        assert [name for name in names if name not in page] == []
        for agent in agents:
            order = node.kill(session=agent.trace_id.hex())
            assert node.get(f"/orders/{order}")["match"]["session"] == agent.session
            node.release(order)

    order = first.kill(service=session_id)
    second.get(f"/orders/{order}")
    assert [second.get("/check", session=name)["allow"] for name in names] == [False] * 8
    told = "it does not use Loopstop's library, and was told to stop when it asked"
    eventually(
        lambda: [one["detail"] for one in first.get(f"/orders/{order}/reach")["targets"]] == [told] * 8
    )


def test_a_lost_node_keeps_a_kill_from_being_settled_until_its_agent_has_confirmed(own_cluster, fleet_on):
    first, second = own_cluster().nodes
    fleet = fleet_on(second)
    worker = fleet.at_work(fleet.worker(), "Slow job", session="cut off", awaited=True)
    eventually(lambda: (reach := first.get("/reach", all=True))["sessions"] and not reach["early"])
    second.process.send_signal(signal.SIGSTOP)
    known, unknown = first.kill(session="cut off"), first.kill(session="begun since")
    done = loopstop(
        "kill", "another", "--reason", "a drill", "--wait", "--timeout", "15s", "--url", first.url
    )
    assert (done.returncode, f":{second.process.pid}" in done.stdout) == (1, True), done.stdout
    assert states(first.get(f"/orders/{known}/reach")) == {"cut off": "unconfirmed"}
    assert not first.get(f"/orders/{unknown}/reach")["settled"]

    second.process.send_signal(signal.SIGCONT)
    assert worker.outcome().startswith("killed")
    eventually(lambda: first.get(f"/orders/{known}/reach")["settled"])
    assert states(first.get(f"/orders/{known}/reach")) == {"cut off": "stopped"}
