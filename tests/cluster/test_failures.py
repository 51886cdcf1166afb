"""Nodes, NATS and ClickHouse go away while spans come."""

import itertools
import secrets
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import clickhouse_connect
import requests

from loopstop_processor.cluster.partitions import STREAM
from tests.cluster.machines import figure
from tests.processes import eventually
from tests.traces import Agent, protobuf, put, stamped


def deliver(nodes, spans):
    """As an exporter behind a load balancer: again and again, until a node says yes."""
    turns = itertools.cycle(nodes)

    def is_accepted():
        with suppress(requests.RequestException), requests.Session() as http:
            headers = {"Content-Type": "application/x-protobuf"}
            return http.post(f"{next(turns).url}/v1/traces", protobuf(spans), headers=headers, timeout=15).ok

    eventually(is_accepted)


@contextmanager
def healthy_load(nodes):
    """Gives the spans that have been acknowledged. Without its edits, this work would be a loop."""
    acknowledged, done = [], threading.Event()

    def work(number):
        agents = [Agent(f"work-{number}-{n}").prompt("Fix it.") for n in range(8)]
        while not done.wait(0.25):
            for agent in agents:
                agent.spans.clear()
                agent.step("edit", {"text": secrets.token_hex(8)}, "ok").step(
                    "shell", {"run": "pytest"}, "1 failed"
                )
            spans = [span for agent in agents for span in agent.spans]
            deliver(nodes[number:] + nodes[:number], spans)
            acknowledged.extend(spans)

    with ThreadPoolExecutor() as threads:
        senders = [threads.submit(work, number) for number in range(len(nodes))]
        try:
            eventually(lambda: len(acknowledged) > 200)
            yield acknowledged
        finally:
            done.set()
        for sender in senders:
            sender.result()


class Loops:
    """Each has five laps, which is the least that is caught, so none may be forgotten."""

    def __init__(self, name):
        agents = [Agent(f"{name}-{n}").prompt("Go.").loop(5) for n in range(24)]
        for agent in agents[::2]:
            stamped(agent.spans, run=agent.session)
        self.names = [agent.session for agent in agents]
        self.beginnings = [span for agent in agents for span in agent.spans[:6]]
        self.ends = [span for agent in agents for span in agent.spans[6:]]
        self.spans = self.beginnings + self.ends

    def await_kills(self, node):
        eventually(lambda: set(self.names) <= set(killed(node)))


def killed(node):
    return Counter(order["match"].get("session") for order in node.get("/kills"))


def assert_stored_once(cluster, spans):
    cluster.await_stored()
    with closing(clickhouse_connect.get_client(dsn=cluster.clickhouse.dsn, compress=False)) as client:
        stored = [span_id for (span_id,) in client.query("SELECT span_id FROM spans FINAL").result_rows]
    assert sorted(stored) == sorted(span.span_id.hex() for span in spans)


def assert_each_was_told_once(node, names):
    assert killed(node) == Counter(names)
    eventually(lambda: all(node.report(name)["live_findings"] for name in names))
    assert {len(node.report(name)["live_findings"]) for name in names} == {1}
    assert (
        max(Counter(one["session"] for one in node.get("/notices") if one["session"] in names).values()) == 1
    )


# No budget may stop the healthy work, however long a slow machine keeps it going.
POLICY = 'breaker.kills = "off"\nbudgets.action = "warn"'


def test_nothing_is_lost_when_a_worker_is_killed_under_load_and_then_the_leader_of_nats(own_cluster):
    cluster = own_cluster(nodes=3, policy=POLICY)
    victim, *survivors = cluster.nodes
    standing = victim.kill(session="banned")
    first, second = Loops("worker"), Loops("leader")

    with healthy_load(cluster.nodes) as acknowledged:
        deliver([victim], first.beginnings)
        victim.process.kill()
        victim.process.communicate()
        deliver(survivors, first.ends)
        first.await_kills(survivors[0])

        deliver(survivors, second.beginnings)
        cluster.nats.kill(cluster.nats.leader(STREAM))
        assert not any(node.get("/check", session="banned")["allow"] for node in survivors)
        deliver(survivors, second.ends)
        second.await_kills(survivors[0])

    assert_stored_once(cluster, acknowledged + first.spans + second.spans)
    assert not any(node.get("/check", session="banned")["allow"] for node in survivors)
    survivors[0].release(standing)
    assert_each_was_told_once(survivors[0], first.names + second.names)


def test_partitions_pass_to_a_node_that_joins_and_from_one_that_leaves_or_freezes(own_cluster):
    cluster = own_cluster(nodes=1, policy=POLICY)
    (first,) = cluster.nodes
    joining, freezing, thawing, leaving = map(Loops, ("joining", "freezing", "thawing", "leaving"))

    with healthy_load([first]) as acknowledged:
        deliver([first], joining.beginnings)
        second = cluster.add_node()
        cluster.await_shares()
        deliver([second], joining.ends)
        joining.await_kills(first)

        deliver([first], freezing.beginnings + thawing.beginnings)
        second.process.send_signal(signal.SIGSTOP)
        deliver([first], freezing.ends)
        freezing.await_kills(first)
        # What the frozen node remembers of these is out of date when they come back to it.
        deliver([first], [span for at, span in enumerate(thawing.ends) if at % 4 < 2])
        second.process.send_signal(signal.SIGCONT)
        cluster.await_shares()
        deliver([second], [span for at, span in enumerate(thawing.ends) if at % 4 >= 2])
        thawing.await_kills(first)

        # It leaves with their last steps still waiting to be judged.
        deliver([second], leaving.spans)
        silences = first.log.read_text().count("has been silent")
        assert second.stop() == 0
        leaving.await_kills(first)
        assert first.log.read_text().count("has been silent") == silences

    every = (joining, freezing, thawing, leaving)
    assert_stored_once(cluster, acknowledged + [span for loops in every for span in loops.spans])
    assert_each_was_told_once(first, [name for loops in every for name in loops.names])


def test_without_clickhouse_loops_are_stopped_and_spans_wait_until_the_queue_is_full(own_cluster):
    cluster = own_cluster(env={"LOOPSTOP_QUEUE_MB": "2", "LOOPSTOP_PARTITIONS": "4"})
    node, loops = cluster.nodes[0], Loops("loop")
    cluster.clickhouse.close()
    deliver([node], loops.spans)
    loops.await_kills(node)

    accepted = list(loops.spans)
    for _ in range(20):
        (span,) = Agent(None).tool("read", {}, "ok").spans
        put(span, {"file": secrets.token_hex(100_000)})
        if not (answer := node.export(protobuf([span]))).ok:
            break
        accepted.append(span)
    assert (answer.status_code, b"the queue of spans is full" in answer.content) == (503, True)
    assert node.call("GET", "/readyz").json() == {"store": "failing", "queue": "failing"}

    cluster.clickhouse.start()
    assert_stored_once(cluster, accepted)
    assert_each_was_told_once(node, loops.names)
    node.send([span])

    for name in cluster.nats.processes:
        cluster.nats.kill(name)
    assert node.export(protobuf(loops.spans)).status_code == 503
    assert figure(node, "queue_failing") == 1
