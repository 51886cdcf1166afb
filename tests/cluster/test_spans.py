"""Spans that come to either of two nodes, with nothing failing."""

import gzip
import secrets

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from loopstop_processor.cluster.partitions import PIECES, subject_of
from tests.cluster.machines import figure
from tests.processes import eventually
from tests.traces import Agent, protobuf, put, stamped

# Enough that some are bound to begin on one node and end on the other.
COPIES = 6


def work(agent, kind):
    agent.prompt(f"Look into {secrets.token_hex(4)}.")
    return agent.loop(7) if kind == "loop" else agent.edit_and_test(6)


def unname(spans):
    for span in spans:
        kept = [pair for pair in span.attributes if pair.key != "gen_ai.conversation.id"]
        del span.attributes[:]
        span.attributes.extend(kept)


def with_stamps(name, kind):
    return stamped(work(Agent(name), kind).spans, run=name)


def named(name, kind):
    return work(Agent(name), kind).spans


def named_by_its_root(name, kind):
    agent = work(Agent(name, history=True), kind)
    unname(agent.spans)
    agent.span("POST /chat", {})
    return agent.spans


def named_midway(name, kind):
    spans = named(name, kind)
    unname(spans[:5] + spans[6:])
    return spans


def named_on_model_calls(name, kind):
    spans = named(name, kind)
    unname(spans[1::2])
    return spans


def one_trace(_, kind):
    return named(None, kind)


def a_trace_for_each_call(_, kind):
    return work(Agent(None, plain=True), kind).spans


def a_trace_for_each_turn(_, kind):
    spans = work(Agent(None, history=True), kind).spans
    for model, tool in zip(spans[::2], spans[1::2], strict=True):
        model.trace_id = tool.trace_id = secrets.token_bytes(16)
    return spans


SHAPES = (
    *(with_stamps, named, named_by_its_root, named_midway, named_on_model_calls),
    *(one_trace, a_trace_for_each_call, a_trace_for_each_turn),
)


def outcome(server, spans):
    """What became of the session that the first of these is in."""
    report = server.report(spans[0].trace_id.hex())
    findings = [
        (one["id"], one["detector"], one["after_tool_calls"]) for one in report.get("live_findings", ())
    ]
    return report.get("session_id"), report.get("spans"), findings, len(report.get("orders", ()))


def send_by_turns(nodes, sessions, await_stored=lambda: None):
    """Each export has a few spans of every session, and goes to the next node."""
    for turn, at in enumerate(range(0, max(map(len, sessions)), 3)):
        nodes[turn % len(nodes)].send([span for spans in sessions for span in spans[at : at + 3]])
        await_stored()


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.__name__)
def test_the_findings_equal_those_of_one_process(cluster, server, session_id, shape):
    loops = [shape(f"{session_id}-loop-{n}", "loop") for n in range(COPIES)]
    healthy = [shape(f"{session_id}-work-{n}", "work") for n in range(COPIES)]
    send_by_turns([server], healthy + loops)
    send_by_turns(cluster.nodes, healthy + loops, cluster.await_stored)

    for where in (server, *cluster.nodes):
        eventually(lambda where=where: all(all(outcome(where, spans)) for spans in loops))
    cluster.await_stored()
    expected = [outcome(server, spans) for spans in loops + healthy]
    assert [(one[1], len(one[2])) for one in expected] == [
        *((len(spans), 1) for spans in loops),
        *((len(spans), 0) for spans in healthy),
    ]
    assert [outcome(cluster.nodes[0], spans) for spans in loops + healthy] == expected


def test_a_conversation_with_no_id_that_drops_its_oldest_messages_is_joined_through_one_node(cluster):
    agents = [Agent(None, plain=True).prompt(secrets.token_hex(4)) for _ in range(COPIES)]
    for _ in range(8):
        for agent in agents:
            del agent.loop(1).messages[:-4]
        cluster.nodes[0].send([agent.spans[-1] for agent in agents])
    for agent in agents:
        eventually(lambda agent=agent: outcome(cluster.nodes[1], agent.spans)[1] == 8)


def test_an_export_sent_to_both_nodes_makes_no_second_span_finding_or_alert(cluster, session_id):
    spans = with_stamps(session_id, "loop")
    for node in cluster.nodes * 2:
        node.send(spans)
    cluster.await_stored()
    for node in cluster.nodes:
        eventually(lambda node=node: all(outcome(node, spans)))
        _, stored, findings, orders = outcome(node, spans)
        assert (stored, len(findings), orders) == (14, 1, 1)
        assert len(eventually(lambda node=node: notices(node, session_id))) == 1


def notices(node, session):
    return [one for one in node.get("/notices") if one.get("session") == session]


def test_a_batch_and_a_single_span_that_are_larger_than_a_message_are_stored_whole(cluster, session_id):
    agent = Agent(session_id).prompt("Read them.")
    for size in (*[100_000] * 30, 5_000_000):
        put(
            agent.step("read", {"size": secrets.token_hex(4)}, "ok").spans[-1],
            {"file": secrets.token_hex(size // 2)},
        )
    cluster.nodes[0].send(agent.spans)
    cluster.await_stored()
    stored = cluster.nodes[1].call("GET", "/api/v1/spans", params={"session": session_id}).content
    assert all(span.SerializeToString() in stored for span in agent.spans)
    eventually(lambda: not cluster.nats.stream(PIECES).state.messages)


def test_bad_input_is_refused_as_one_process_refuses_it(cluster, server, session_id):
    spans = named(session_id, "work")
    spans[0].span_id = b"short"
    bodies = [(b"\xff" * 9, {}), (b"", {}), (protobuf(spans), {})]
    bodies += [(gzip.compress(bytes(65 << 20)), {"Content-Encoding": "gzip"})]
    here, there = ([one.export(body, **how) for body, how in bodies] for one in (server, cluster.nodes[0]))
    assert [answer.status_code for answer in there] == [400, 200, 200, 413]
    assert [answer.content for answer in there] == [answer.content for answer in here]
    assert ExportTraceServiceResponse.FromString(there[2].content).partial_success.rejected_spans == 1


def test_a_message_that_cannot_be_read_does_not_block_its_partition(cluster, session_id):
    partitions = int(figure(cluster.nodes[0], "partitions"))
    for partition in range(partitions):
        cluster.connection.call(cluster.connection.jetstream.publish(subject_of(partition), b"no parcel"))
    cluster.nodes[0].send(named(session_id, "work"))
    cluster.await_stored()
    assert cluster.nodes[1].report(session_id)["spans"] == 24
    assert sum(figure(node, "queue_unreadable") for node in cluster.nodes) == partitions
    assert cluster.nodes[0].call("GET", "/readyz").json() == {"store": "ok", "queue": "ok"}
