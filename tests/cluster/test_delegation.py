import socket
import sys
from functools import partial

from tests.end_to_end.test_stops import hand_back, paced_by_the_server
from tests.processes import eventually


def test_a_delegation_cycle_whose_agents_send_to_different_nodes_is_caught_and_stopped(
    cluster, scripted, spawn, session_id
):
    model = scripted(paced_by_the_server(cluster.nodes[0], hand_back, enough=8))
    names, agents = [f"planner-{session_id}", f"reviewer-{session_id}"], []
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        parts = zip(names, cluster.nodes, (first, second), (second, first), (["Begin."], []), strict=True)
        for name, node, own, other, task in parts:
            program = (sys.executable, "-m", "loopstop_cli.demo.colleague", name, own.fileno())
            command = ("run", "--service", name, "--url", node.url, "--", *program, other.getsockname()[1])
            agents.append(spawn(*command, *task, env=model.environment, pass_fds=[own.fileno()]))

    for agent in agents:
        assert "passed the same work back and forth 3 times" in agent.communicate(timeout=120)[1]
    assert agents[0].returncode == 3
    assert len(model.requests) in (7, 8)
    (order,) = cluster.nodes[1].get("/kills")
    stopped = partial(cluster.nodes[1].acknowledged, order["id"], "stopped")
    eventually(lambda: {one["service"] for one in stopped()} == set(names))
