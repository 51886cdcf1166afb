"""What a process tells the server of its work, and what it makes of the server's answers."""

import queue
import threading
import time
from contextlib import closing, contextmanager

import orjson
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

import loopstop
from loopstop._internal.order_feed import OrderFeed
from loopstop._internal.servers import Servers
from loopstop.testing import call, say
from loopstop_detection.findings import Action
from loopstop_detection.matches import Subject
from tests.processes import eventually, serving
from tests.traces import Agent, report


def states(server, order):
    return {one["session"]: one["state"] for one in server.get(f"/orders/{order}/reach")["targets"]}


def at_work(server, **match):
    return [one["session"] for one in server.get("/reach", **match)["targets"]]


@pytest.mark.parametrize("busy_in", ["a tool", "a model call"])
def test_a_session_is_not_stopped_while_another_of_its_branches_is_in_a_call(
    server, scripted, agent, session_id, busy_in
):
    began, may_end = threading.Event(), threading.Event()

    def linger(*_):
        began.set()
        may_end.wait(120)
        return say("Done.")

    def branch(work, session=session_id):
        try:
            with loopstop.session(session):
                work()
        except loopstop.AgentKilled:
            return "refused"

    loopstop.init(url=server.url, service=session_id)
    work = loopstop.tool(linger) if busy_in == "a tool" else agent(scripted(linger)).ask
    slow = threading.Thread(target=branch, args=[work])
    slow.start()
    try:
        began.wait(60)
        order = server.kill(service=session_id)
        eventually(lambda: server.acknowledged(order, "received"))
        quick = loopstop.tool(lambda: None)
        assert [branch(quick), branch(quick, "another")] == ["refused"] * 2
        # Acknowledgements go out in order, so the first refusal's would be there by now.
        eventually(lambda: "another" in states(server, order))
        assert states(server, order) == {session_id: "stopping", "another": "stopped"}
    finally:
        may_end.set()
        slow.join()
    eventually(lambda: states(server, order)[session_id] == "stopped")


def test_a_session_whose_answer_was_a_tool_call_is_over_when_its_block_is(
    server, scripted, agent, session_id
):
    loopstop.init(url=server.url)
    extractor = agent(scripted([call("final_result", name="Ada")]))
    extractor.messages.append({"role": "user", "content": "Who wrote it?"})
    with loopstop.session(session_id):
        extractor.request()
        order = server.kill(session=session_id)
        eventually(lambda: states(server, order) == {session_id: "stopping"})
    eventually(lambda: states(server, order) == {session_id: "ended"})
    eventually(lambda: not at_work(server, session=session_id))


def test_a_users_place_is_free_as_soon_as_its_block_closes(own_server, scripted, agent, tmp_path):
    (tmp_path / "policy.toml").write_text("budgets.user.sessions = 1")
    server, model = own_server("--policy", tmp_path / "policy.toml"), scripted([call("final_result")])
    loopstop.init(url=server.url)
    for session in ("first", "second", "third"):
        with loopstop.session(session, user="ada"):
            extractor = agent(model)
            extractor.messages.append({"role": "user", "content": f"Read the {session} letter."})
            extractor.request()
    eventually(lambda: server.report("third").get("llm_calls"))
    assert server.get("/orders") == []


@contextmanager
def feed_from(url, before_start=lambda _: None):
    with closing(OrderFeed(Servers([url], None), "p", lambda _: None, lambda _: None)) as feed:
        before_start(feed)
        feed.start(None)
        eventually(lambda: feed.connected)
        yield feed


def test_a_pause_that_was_approved_while_its_agent_was_away_is_over_when_that_returns(own_server, tmp_path):
    (tmp_path / "policy.toml").write_text('detectors.repeat.action = "pause"')
    server = own_server("--policy", tmp_path / "policy.toml")
    server.send(Agent("s").prompt("Go.").loop(5).spans)
    (order,) = eventually(lambda: server.get("/orders"))
    server.release(order["id"])
    (found,) = report(Agent("s").prompt("Go.").loop(5)).findings
    finding = found.model_copy(update={"id": order["finding"], "action": Action.PAUSE})

    def pause_itself(feed):
        feed.pause("s", finding)
        assert [one.id for one in feed.holding(Subject("s"))] == [order["id"]]

    with feed_from(server.url, pause_itself) as feed:
        assert feed.holding(Subject("s")) == []


def test_an_order_that_a_frozen_process_reads_late_still_ends_on_time():
    app, to_send, given_at = FastAPI(), queue.SimpleQueue(), time.time() - 7200
    order = {"id": "o", "match": {"all": True}, "reason": "for an hour", "author": "ann"}
    order |= {"created_at": given_at, "expires_at": given_at + 3600}
    to_send.put(b"event: standing\ndata: %s\n\n" % orjson.dumps({"now": given_at, "orders": [order]}))

    @app.get("/api/v1/push")
    def push():
        return StreamingResponse(iter(to_send.get, None), media_type="text/event-stream")

    with serving(app) as url, feed_from(url) as feed:
        try:
            assert feed.reaching(Subject("s"))
            to_send.put(b": heartbeat %.3f\n\n" % time.time())
            eventually(lambda: not feed.reaching(Subject("s")))
        finally:
            feed.close()
            to_send.put(None)
