import json

import grpc
import pytest

from tests.processes import eventually
from tests.traces import Agent, protobuf, stamped

ALLOWED = {"allow": True, "reason": None, "order": None, "retry_after": None}


def test_an_order_denies_its_session_until_it_is_released(server):
    order = server.kill("wrong customer", session="a")
    assert server.get("/check", session="a") == ALLOWED | {
        "allow": False,
        "reason": "wrong customer",
        "order": order,
    }
    assert server.get("/check", session="b") == ALLOWED
    server.release(order)
    assert server.get("/check", session="a") == ALLOWED
    assert server.get(f"/kills/{order}")["state"] == "released"


def test_every_field_of_a_match_must_fit(server):
    server.kill(service="billing", user="u1", agent="clerk")
    assert not server.get("/check", service="billing", user="u1", agent="clerk")["allow"]
    assert server.get("/check", service="billing", user="u2", agent="clerk")["allow"]
    assert server.get("/check", service="billing", user="u1")["allow"]


def test_an_order_may_expire(server):
    body = {"match": {"all": True}, "reason": "a drill", "expires_in_seconds": 0.05}
    order = server.call("POST", "/api/v1/kills", json=body).json()["id"]
    eventually(lambda: server.get("/check", session="any")["allow"])
    assert server.get(f"/kills/{order}")["state"] == "expired"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"match": {}, "reason": "x"}, "the match is empty"),
        ({"match": {"all": False}, "reason": "x"}, "the match is empty"),
        ({"match": {"session": ""}, "reason": "x"}, "match.session"),
        ({"match": {"session": "\ud800"}, "reason": "x"}, "match.session"),
        ({"match": {"all": True, "session": "a"}, "reason": "x"}, "cannot be combined"),
        ({"match": {"service": "a", "sesion": "b"}, "reason": "x"}, "match.sesion"),
        ({"match": {"all": True}, "reason": " "}, "reason"),
    ],
)
def test_a_bad_order_is_refused_and_changes_nothing(server, body, cause):
    response = server.call("POST", "/api/v1/kills", json=body)
    assert response.status_code == 422
    assert cause in response.json()["detail"]
    assert server.get("/kills") == []


def test_unknown_ids_are_not_found(server):
    assert server.call("DELETE", "/api/v1/kills/nope").json() == {"detail": "there is no order 'nope'"}
    assert server.call("GET", "/api/v1/sessions/nope").status_code == 404


def test_the_push_stream_gives_the_whole_set_and_then_each_change(server):
    before = server.kill(session="a")
    with server.call("GET", "/api/v1/push", stream=True) as stream:
        lines = (line.split(b": ", 1)[1] for line in stream.iter_lines() if line[:1] not in (b"", b":"))

        def event():
            return next(lines).decode(), [order["id"] for order in json.loads(next(lines))["orders"]]

        assert (next(lines), "text" in json.loads(next(lines))) == (b"policy", True)
        assert event() == ("standing", [before])
        after = server.kill(session="b")
        server.release(before)
        assert [event(), event()] == [("order", [after]), ("release", [before])]


def test_a_loop_from_any_sender_is_denied_until_a_new_run_starts(server, session_id):
    agent = Agent(session_id).prompt("Go.").loop(5)
    server.send(agent.spans)
    eventually(lambda: not server.get("/check", session=session_id)["allow"])
    server.send(agent.new_trace().prompt("Try something else.").loop(1).spans[10:])
    eventually(lambda: server.get("/check", session=session_id)["allow"])


def test_late_spans_revise_the_report_but_not_what_was_enforced(server, session_id):
    spans = Agent(session_id).prompt("Fix it.").edit_and_test(5).spans
    server.send([span for index, span in enumerate(spans) if index % 4 >= 2])
    eventually(lambda: server.report(session_id)["live_findings"])
    server.send(spans)
    report = server.report(session_id)
    assert (report["verdict"], report["findings"], report["tool_calls"]) == ("ok", [], 10)
    assert (len(report["live_findings"]), len(report["orders"])) == (1, 1)


def test_a_session_id_may_hold_anything(server):
    server.send(Agent("team/a b?\nc").loop(1).spans)
    assert server.report("team/a b?\nc")["session_id"] == "team/a b?\nc"


def test_a_server_that_observes_finds_loops_and_orders_nothing(own_server, tmp_path):
    (tmp_path / "policy.toml").write_text('mode = "observe"')
    server = own_server("--policy", tmp_path / "policy.toml")
    server.send(stamped(Agent().prompt("Go.").loop(5).spans))
    assert eventually(lambda: server.report("s1")["live_findings"])[0]["action"] == "kill"
    assert server.get("/kills") == []


@pytest.mark.parametrize("headers", [{"Origin": "https://example.org"}, {"Host": "example.org"}])
def test_another_sites_page_cannot_use_a_server_with_no_token(server, headers):
    body = {"match": {"all": True}, "reason": "x"}
    assert server.call("POST", "/api/v1/kills", json=body, headers=headers).status_code == 403
    assert server.get("/kills") == []


@pytest.mark.parametrize(
    ("site", "purpose", "status"),
    [("cross-site", "image", 403), ("same-site", "script", 403), ("cross-site", "document", 200)],
)
def test_another_sites_page_can_link_to_it_and_cannot_fetch_from_it(server, site, purpose, status):
    headers = {"Sec-Fetch-Site": site, "Sec-Fetch-Dest": purpose}
    assert server.call("GET", "/api/v1/check", headers=headers).status_code == status


def test_a_token_guards_everything_but_the_health_check(own_server):
    server = own_server(env={"LOOPSTOP_TOKEN": "s3cret"})
    body = protobuf(Agent().loop(1).spans)
    assert server.call("GET", "/healthz").status_code == 200
    assert server.call("GET", "/api/v1/kills").status_code == 401
    assert server.export(body, Authorization="Bearer wrong").status_code == 401
    assert server.export(body, Authorization="Bearer s3cret").status_code == 200
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        assert export(body, metadata=[("authorization", "Bearer s3cret")]) == b""
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            export(body)


def test_any_trace_of_an_unnamed_session_serves_to_kill_it_and_to_check(server):
    spans = Agent(session=None, plain=True).prompt("Fix it.").edit_and_test(2).spans
    server.send(spans)
    server.kill(session=spans[1].trace_id.hex())
    assert [server.get("/check", session=span.trace_id.hex())["allow"] for span in spans] == [False] * 4


def test_mistaken_requests_are_named(server):
    assert "session_id" in server.call("GET", "/api/v1/check?session_id=a").json()["detail"]
    assert "Content-Type" in server.call("POST", "/api/v1/kills", data={"match": "all"}).json()["detail"]
    acknowledgement = {"order": "a", "state": "stopped", "process": "p", "session": "\ud800"}
    assert server.call("POST", "/api/v1/acknowledgements", json=[acknowledgement]).status_code == 422


def test_live_sessions_are_listed_with_their_tension(server, session_id):
    server.send(stamped(Agent(session_id).prompt("Go.").loop(4).spans))
    assert next(one for one in server.get("/sessions") if one["session_id"] == session_id)["tension"] > 0.3
