"""What is deleted at one node leaves them all: those that run, one that was away, and one that is new."""

import signal
import time
from contextlib import closing
from datetime import UTC, datetime

from loopstop_processor.cluster.log import Log
from loopstop_processor.cluster.sweeper import Sweeper
from loopstop_processor.control_file import ControlFile
from loopstop_processor.order_book import OrderBook
from loopstop_processor.upkeep.deletion_book import DELETED_REASON, DeletionBook
from tests.processes import eventually
from tests.traces import Agent, stamped
from tests.upkeep import disk
from tests.upkeep.work import ask_to_delete, research, stored, wait_until_done


def test_a_users_data_leaves_every_node_and_sessions_that_go_on_are_stored_whole(own_cluster, tmp_path):
    cluster, secret, process = own_cluster(nodes=3), "confidential" * 3, "a telltale process"
    first, second, away = cluster.nodes
    agents = [research(f"ada {number}", secret, "ada") for number in range(6)]
    going_on = [research(f"going on {number}", "public", "ada") for number in range(6)]
    looping = Agent("ada loops")
    looping.clock.now, looping.extra = time.time() - 60, {"user.id": "ada"}
    first.send(
        [span for agent in agents + going_on for span in agent.spans]
        + stamped(looping.prompt("Go.").loop(5).spans)
    )
    (order,) = eventually(lambda: away.get("/kills"))
    word = {"order": order["id"], "state": "stopped", "process": process, "session": "ada loops"}
    assert away.call("POST", "/api/v1/acknowledgements", json=[word]).status_code == 204
    eventually(lambda: all(stored(first, agent.session) == agent.spans for agent in agents + going_on))
    for node in cluster.nodes:
        eventually(lambda node=node: node.get("/notices") and disk.holding(node.data, process))
        assert secret in node.call("GET", "/api/v1/postmortems/ada 0").text
    assert disk.holding(cluster.folder / "engine", secret)
    away.stop(signal.SIGTERM)

    deletion = ask_to_delete(second, user="ada")
    wait_until_done(first, deletion)
    assert disk.holding(cluster.folder / "engine", secret) == []
    for node in (first, second, away.start(), cluster.add_node()):
        assert node.get(f"/deletions/{deletion}")["done_at"]
        assert [(one["reason"], one["acknowledgements"]) for one in node.get("/kills")] == [
            (DELETED_REASON, [])
        ]
        assert node.call("GET", "/api/v1/postmortems/ada 0").status_code == 404
        assert (node.get("/notices"), node.get("/reach", all=True)["sessions"]) == ([], 0)
        assert disk.holding(node.data, process) == []
        assert [entry["action"] for entry in node.get("/audit")] == ["delete", "kill"]
    for agent in going_on:
        sent = len(agent.spans)
        second.send(agent.step("fetch", {"page": "next"}, "more").spans[sent:])
        eventually(lambda agent=agent, sent=sent: stored(first, agent.session) == agent.spans[sent:])

    with cluster.nats.connect() as connection, closing(ControlFile(tmp_path / "orders")) as file:
        log = Log(connection, "control")

        def kinds():
            return {entry.key.partition(".")[0] for entry in log.read(0, log.extent().last)}

        with closing(Sweeper(log, DeletionBook(OrderBook(file)))) as sweeper:
            before = kinds()
            sweeper.sweep(datetime.fromisoformat(order["created_at"]))
            assert kinds() == before
            sweeper.sweep(datetime.now(UTC))
            assert before - kinds() == {"Heard", "Unconfirmed", "DeletionNames"}
    assert [one["reason"] for one in cluster.add_node().get("/kills")] == [DELETED_REASON]
