import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

import loopstop
from loopstop._internal import lifecycle, settings
from loopstop.testing import Reply, call, say
from tests.processes import eventually, free_port


def refused(agent):
    try:
        agent.ask()
    except loopstop.AgentKilled as killed:
        return killed
    return None


def test_an_order_stops_one_session_and_a_release_lets_it_go_on(server, scripted, agent, session_id):
    model = scripted([say("Hello.")])
    order = server.kill("wrong customer", session=session_id)
    loopstop.init(url=server.url)
    with loopstop.session(session_id):
        assert str(refused(agent(model))) == "Loopstop stopped this agent: wrong customer (ordered by api)."
        assert model.requests == []
        with loopstop.session("another"):
            assert agent(model).ask() == "Hello."
        assert eventually(lambda: server.acknowledged(order, "stopped"))[0]["session"] == session_id
        server.release(order)
        eventually(lambda: not refused(agent(model)))


@pytest.mark.parametrize("reply", [call("pay"), Reply(status=500)], ids=["no tool runs", "no retry leaves"])
def test_an_order_that_lands_during_a_request_stops_what_would_follow(server, scripted, agent, reply):
    def script(_):
        order = server.kill(service="payer")
        eventually(lambda: server.acknowledged(order, "received"))
        return reply

    loopstop.init(url=server.url, service="payer")
    model = scripted(script)
    payer = agent(model, max_retries=3)
    assert refused(payer).order.match.service == "payer"
    assert (len(model.requests), payer.tool_runs) == (1, 0)


def test_an_order_on_everything_holds_for_observers_tools_and_untraced_endpoints(server, scripted, agent):
    server.kill(all=True)
    loopstop.init(url=server.url, observe=True)
    observer = agent(scripted([say("Hello.")]))
    assert refused(observer)
    with pytest.raises(loopstop.AgentKilled):
        loopstop.tool(lambda: pytest.fail("it ran"))()
    with pytest.raises(loopstop.AgentKilled):
        observer.client.responses.create(model="m", input="Hello")


def test_the_server_orders_no_stop_for_an_agent_that_observes(server, scripted, agent, session_id):
    loopstop.init(url=server.url, observe=True)
    with loopstop.session(session_id):
        assert agent(scripted([call("search")] * 8 + [say("Done.")])).ask() == "Done."
    eventually(lambda: server.report(session_id).get("llm_calls") == 9)
    report = server.report(session_id)
    assert (report["verdict"], len(report["live_findings"]), report["orders"]) == ("kill", 1, [])


def test_the_servers_verdict_on_an_old_run_does_not_hit_the_next(server, scripted, agent, session_id):
    loopstop.init(url=server.url)
    with loopstop.session(session_id):
        assert refused(agent(scripted([call("search")])))
        (order,) = eventually(lambda: server.get("/kills"))
        eventually(lambda: server.acknowledged(order["id"], "received"))
        assert agent(scripted([say("Hello.")])).ask("Something else.") == "Hello."


def test_with_the_server_away_orders_hold_and_spans_wait_for_it(own_server, scripted, agent):
    server, model = own_server(), scripted([say("Hello.")])
    order = server.kill(user="blocked")
    loopstop.init(url=server.url)
    eventually(lambda: server.acknowledged(order, "received"))
    server.stop()
    with loopstop.session("s1", user="blocked"):
        assert refused(agent(model))
    with loopstop.session("s2"):
        assert agent(model).ask() == "Hello."
    server.start()
    eventually(lambda: server.report("s2").get("llm_calls") == 1)
    eventually(lambda: server.acknowledged(order, "stopped"))
    later = server.kill(all=True)
    eventually(lambda: server.acknowledged(later, "received"))
    assert refused(agent(model))


def test_a_server_that_never_answers_leaves_local_detection_whole(scripted, agent):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        loopstop.init(url=f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert agent(scripted([say("Hello.")])).ask() == "Hello."
        assert refused(agent(scripted([call("search")]))).finding.detector == "repeat"


def test_failing_closed_refuses_work_while_the_server_is_away(scripted, agent):
    loopstop.init(url=f"http://127.0.0.1:{free_port()}", fail_closed=True)
    assert "fail closed" in str(refused(agent(scripted([say("Hello.")]))))


def test_a_server_at_the_default_address_is_found(server, scripted, agent, session_id, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(settings, "DEFAULT_URL", server.url)
        patch.delenv("LOOPSTOP_URL")
        loopstop.init()
    with loopstop.session(session_id):
        agent(scripted([say("Hello.")])).ask()
    eventually(lambda: server.report(session_id))


def test_another_backend_at_the_default_address_gets_no_spans(scripted, agent, monkeypatch):
    methods = []

    class OtherBackend(BaseHTTPRequestHandler):
        def log_request(self, *_):
            methods.append(self.command)

    with ThreadingHTTPServer(("127.0.0.1", 0), OtherBackend) as other, monkeypatch.context() as patch:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        patch.setattr(settings, "DEFAULT_URL", f"http://127.0.0.1:{other.server_port}")
        patch.delenv("LOOPSTOP_URL")
        loopstop.init()
        agent(scripted([say("Hello.")])).ask()
        eventually(lambda: len(methods) >= 3)
        loopstop.init(url="off")
        other.shutdown()
    assert set(methods) == {"GET"}


def test_the_scripted_model_reports_a_broken_script_as_an_error_of_the_request(scripted, agent):
    with pytest.raises(openai.BadRequestError, match="ZeroDivisionError"):
        agent(scripted(lambda _: 1 / 0)).ask()


def test_killing_one_chat_spares_strangers_who_open_with_the_same_words(server, scripted, agent):
    def kill_the_first(_):
        if len(model.requests) == 1:
            order = server.kill(session=next(iter(lifecycle.runtime().conversations._sessions)))
            eventually(lambda: server.acknowledged(order, "received"))
        return say("Hello.")

    def greeted():
        chat = agent(model)
        chat.messages.append({"role": "assistant", "content": "How can I help?"})
        return chat

    loopstop.init(url=server.url)
    model = scripted(kill_the_first)
    first = greeted()
    assert refused(first)
    assert greeted().ask() == "Hello."
    with pytest.raises(loopstop.AgentKilled):
        first.go_on()
