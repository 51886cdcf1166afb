import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.end_to_end.drill import assert_a_kill_stops_an_agent
from tests.processes import eventually, python
from tests.traces import Agent, protobuf

pytestmark = pytest.mark.faults


def test_a_kill_stops_an_agent_while_exports_are_refused_for_want_of_room(
    own_server, scripted, spawn, monkeypatch
):
    batch = protobuf(Agent("busy").prompt("Fix it.").edit_and_test(50).spans)
    # Room for two batches, where the real limit would take a minute to work off.
    cramped = f"""
        from loopstop_processor import pipeline
        from loopstop_cli.main import main
        pipeline.MAX_UNANSWERED_BYTES = {2 * len(batch)}
        main()
    """
    monkeypatch.setattr("tests.processes.SERVER", python(cramped))
    server, answers, done = own_server(), Counter(), threading.Event()

    def flood():
        with requests.Session() as http:
            http.headers["Content-Type"] = "application/x-protobuf"
            while not done.wait(0.01):
                answers[http.post(f"{server.url}/v1/traces", batch, timeout=60).status_code] += 1

    with ThreadPoolExecutor(4) as threads:
        senders = [threads.submit(flood) for _ in range(4)]
        try:
            refused_before = eventually(lambda: answers[503])
            assert_a_kill_stops_an_agent(server, scripted, spawn)
        finally:
            done.set()
    assert [sender.result() for sender in senders] == [None] * 4
    assert answers[503] > refused_before
    assert answers.keys() == {200, 503}
    assert server.metric('exports_total{outcome="unavailable"}') >= answers[503]
    eventually(lambda: server.metric("unanswered_bytes") == 0)
    assert server.export(batch).ok
    assert server.report("busy")["spans"] == 200
