import signal

import pytest

from tests.processes import eventually
from tests.traces import Agent, stamped


@pytest.mark.parametrize(("how", "exit_code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_sessions_and_orders_outlive_the_server(own_server, how, exit_code):
    server = own_server()
    server.send(stamped(Agent("looping").prompt("Go.").loop(5).spans))
    plain = Agent(session=None, plain=True).prompt("Read it.").edit_and_test(20)
    for span in plain.spans[:3]:
        server.send([span])
    server.send(plain.spans[3:])
    server.kill(user="blocked")
    server.release(server.kill(all=True))
    eventually(lambda: server.report("looping")["live_findings"])

    def state():
        listed = [{**one, "tension": None} for one in server.get("/sessions")]
        last_trace = plain.spans[-1].trace_id.hex()
        return (
            server.report("looping"),
            server.report(last_trace),
            server.get("/kills"),
            listed,
        )

    before = state()
    assert (before[1]["llm_calls"], len(before[2]), len(before[3])) == (40, 2, 2)
    with server.call("GET", "/api/v1/push", stream=True):
        assert server.stop(how) == exit_code
    server.start()
    assert state() == before
    assert not server.get("/check", user="blocked")["allow"]
    assert not server.get("/check", session="looping")["allow"]
    assert server.get("/check", session="another")["allow"]
