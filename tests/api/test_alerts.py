import base64
import json
import shlex
import threading

import pytest
from fastapi import FastAPI, Request, Response
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook

from loopstop_api import notices
from loopstop_api.webhooks import WebhookSettings
from loopstop_processor.errors import CannotStart
from tests.processes import eventually, serving
from tests.traces import Agent, stamped

SECRET = "whsec_" + base64.b64encode(b"a secret of thirty-two bytes....").decode()
HOSTILE = "-x; rm -rf ~ <!channel> & @here"


def loop_in(session):
    return stamped(Agent(session).prompt("Go.").loop(5).spans)


def test_notices_are_signed_retried_and_sent_without_holding_up_a_kill(own_server):
    app, may_answer, tries, taken = FastAPI(), threading.Event(), [], {"signed": [], "slack": []}

    @app.post("/{receiver}")
    async def receive(receiver: str, request: Request):
        tries.append(receiver)
        if not may_answer.is_set():
            return Response(status_code=503)
        return taken[receiver].append((await request.body(), dict(request.headers)))

    def told():
        return [
            one for body, headers in taken["signed"] for one in Webhook(SECRET).verify(body, headers)["data"]
        ]

    with serving(app) as url:
        server = own_server(
            env={
                "LOOPSTOP_WEBHOOK_URL": f"{url}/signed",
                "LOOPSTOP_WEBHOOK_SECRET": SECRET,
                "LOOPSTOP_SLACK_URL": f"{url}/slack",
            }
        )
        spans = loop_in(HOSTILE)
        for _ in range(2):
            server.send(spans)
        order = server.kill("a drill", service="billing")
        server.release(order)
        assert not server.get("/check", session=HOSTILE)["allow"]
        eventually(lambda: set(tries) == set(taken))
        may_answer.set()
        eventually(lambda: len(told()) == 3 and b"released" in b"".join(body for body, _ in taken["slack"]))
        by_type = {one["type"]: one for one in told()}
        assert "ran 4 more times" in server.http.get(by_type["stop"]["link"]).text
        assert server.stop() == 0

    assert sorted(one["type"] for one in told()) == ["kill", "release", "stop"]
    assert shlex.split(by_type["stop"]["command"]) == ["loopstop", "exempt", "--", HOSTILE]
    assert (by_type["kill"]["message"], by_type["kill"]["command"]) == (
        "service billing: a drill",
        f"loopstop release {order}",
    )
    slack = "".join(body.decode() for body, _ in taken["slack"])
    assert ("&lt;!channel&gt;" in slack, "<!channel>" in slack) == (True, False)


def test_a_fleets_findings_are_one_short_slack_message_with_an_operators_order_first():
    def notice(kind, service, text):
        return notices.Notice(
            type=kind, by=text, service=service, message=text, link="http://s/", command="c"
        )

    flood = [notice("stop", f"service {number % 30}", "&`\0" * 5000) for number in range(300)]
    texts = [
        block["text"]["text"] for block in notices.for_slack([*flood, notice("kill", "", "ann")])["blocks"]
    ]
    assert texts[0].startswith("`ann` ordered a stop")
    assert ("(and 9 more like it)" in texts[1], texts[10:]) == (True, ["And 210 more."])
    assert max(map(len, texts)) < 3000


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"LOOPSTOP_SLACK_URL": "hooks.test/hush"}, "LOOPSTOP_SLACK_URL must be"),
        ({"LOOPSTOP_WEBHOOK_URL": "http://127.0.0.1/hush"}, "needs LOOPSTOP_WEBHOOK_SECRET"),
        ({"LOOPSTOP_WEBHOOK_URL": "http://127.0.0.1/", "LOOPSTOP_WEBHOOK_SECRET": "hush é" * 9}, "in base64"),
    ],
)
def test_settings_that_cannot_work_are_refused_without_being_shown(environment, cause):
    with pytest.raises(CannotStart, match=cause) as caught:
        WebhookSettings.from_environment(environment)
    assert "hush" not in str(caught.value)


def test_metrics_follow_what_the_server_does(own_server):
    server, spans = own_server(), loop_in("s1")
    server.send(spans)
    server.export(json.dumps("no trace"), "application/json")
    with server.call("GET", "/api/v1/push", stream=True) as push:
        next(lines := push.iter_lines())
        families = list(text_string_to_metric_families(server.call("GET", "/metrics").text))
        lines.close()
    figures = {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
    assert {key: value for key, value in figures.items() if key[0].startswith("loopstop_") and value} == {
        ("loopstop_spans_total",): len(spans),
        ("loopstop_exports_total", "stored"): 1,
        ("loopstop_exports_total", "invalid"): 1,
        ("loopstop_findings_total", "kill"): 1,
        ("loopstop_standing_orders", "kill"): 1,
        ("loopstop_connected_agents",): 1,
        ("loopstop_live_sessions",): 1,
    }
    assert server.call("GET", "/readyz").json() == {"store": "ok"}
