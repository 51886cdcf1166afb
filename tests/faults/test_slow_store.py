import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.end_to_end.drill import assert_a_kill_stops_an_agent
from tests.processes import eventually
from tests.traces import Agent, protobuf, stamped

pytestmark = pytest.mark.faults


def loop(session):
    return stamped(Agent(session).prompt("Go.").loop(5).spans, run=session)


def export(server, spans):
    """On a connection of its own."""
    headers = {"Content-Type": "application/x-protobuf"}
    return requests.post(f"{server.url}/v1/traces", protobuf(spans), headers=headers).status_code


def is_stopped(server, session):
    return not server.get("/check", session=session)["allow"]


def test_while_the_store_hangs_senders_get_503_and_kills_go_on_and_then_it_heals(
    own_server, store, scripted, spawn, session_id
):
    server, known = own_server(*store.options(session_id)), Agent("known").prompt("Go.").edit_and_test(1)
    server.send(known.spans)
    server.stop()
    server.start()
    first, loops = Agent("first").prompt("Go.").loop(1).spans, [loop("new"), known.loop(5).spans[4:]]
    with ThreadPoolExecutor(1) as threads, store.holding():
        stuck = threads.submit(export, server, first)
        eventually(lambda: server.call("GET", "/readyz").json()["store"] == "failing")
        assert [export(server, spans) for spans in loops] == [503, 503]
        eventually(lambda: is_stopped(server, "new") and is_stopped(server, "known"))
        assert server.metric("unanswered_bytes") == len(protobuf(first))
        assert_a_kill_stops_an_agent(server, scripted, spawn)
        assert not stuck.done()
    assert stuck.result() == 200
    eventually(lambda: server.metric('recalls_total{outcome="given_up"}'))
    for spans in loops:
        eventually(lambda spans=spans: export(server, spans) == 200)
    reports = server.report("new"), server.report("known")
    assert [(one["tool_calls"], len(one["live_findings"]), len(one["orders"])) for one in reports] == [
        (5, 1, 1),
        (7, 1, 1),
    ]


def test_sigterm_finishes_the_exports_that_were_accepted(own_server, store, session_id):
    server = own_server(*store.options(session_id))

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) == 0

    with ThreadPoolExecutor(1) as threads, store.holding("draining") as is_holding:
        accepted = threads.submit(export, server, Agent("draining").prompt("Go.").loop(2).spans)
        eventually(is_holding)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: not is_listening())
    assert (accepted.result(), server.process.wait(60)) == (200, 0)
    server.stop()
    assert server.start().report("draining")["spans"] == 4


def test_sigterm_ends_a_server_whose_store_hangs_and_acknowledges_nothing(own_server, store, session_id):
    server = own_server(*store.options(session_id))
    with ThreadPoolExecutor(1) as threads, store.holding("never-stored") as is_holding:
        accepted = threads.submit(export, server, loop("never-stored"))
        eventually(is_holding)
        assert server.stop() == 0
        assert accepted.result() == 503


def test_no_kill_waits_for_heavy_queries_or_for_a_subscriber_that_does_not_read(
    own_server, store, scripted, spawn, session_id
):
    server, returning = own_server(*store.options(session_id)), loop("returning")
    server.send(returning[:6])
    server.stop()
    server.start()
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", server.port))
        deaf.sendall(b"GET /api/v1/push HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        eventually(lambda: server.metric("connected_agents"))
        for _ in range(100):
            server.release(server.kill("a long reason " * 70, user="nobody"))
        # More than the server has threads for.
        with ThreadPoolExecutor(50) as threads, store.holding("heavy") as is_holding:
            queries = [threads.submit(requests.get, f"{server.url}/api/v1/sessions/heavy") for _ in range(50)]
            eventually(is_holding)
            server.send(returning[6:])
            eventually(lambda: is_stopped(server, "returning"))
            assert_a_kill_stops_an_agent(server, scripted, spawn)
            assert not any(query.done() for query in queries)
    assert {query.result().status_code for query in queries} == {404}
