"""One poisonous span costs only itself."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from loopstop_processor.otlp.wire import field
from tests import poisons
from tests.processes import eventually
from tests.traces import Agent, document, protobuf, stamped

EVERY = poisons.POISONS | poisons.FATAL
# Whether Loopstop's library sent it, and the place of the poison: the first call, a model's and a tool's.
CASES = list(product((False, True), (0, 12, 13)))
WORK = {
    "healthy": lambda agent: agent.edit_and_test(8),
    "looping": lambda agent: agent.edit_and_test(4).loop(8),
}


def exports(poison):
    for work, (is_stamped, at) in product(WORK, CASES):
        name = f"{poison}, {work}, {is_stamped}, {at}"
        agent = Agent(name).prompt("Go.")
        agent.extra = {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 100}
        spans = WORK[work](agent).spans
        spans = stamped(spans, run=name, stream=name) if is_stamped else spans
        yield name, len(spans), poisons.export(spans, at, EVERY[poison])


@pytest.fixture(scope="module")
def poisoned(_shared_server):
    """All are sent at once, so that they share inserts. Gives each poison's sessions, and their answers."""

    def send(body):
        with requests.Session() as http:
            http.trust_env = False
            headers = {"Content-Type": "application/x-protobuf"}
            return http.post(f"{_shared_server.url}/v1/traces", body, headers=headers, timeout=120)

    with ThreadPoolExecutor(32) as threads:
        return {
            poison: [(name, size, threads.submit(send, body)) for name, size, body in exports(poison)]
            for poison in EVERY
        }


def findings(server, session):
    return [one["detector"] for one in server.get("/enforcement", session=session)["live_findings"]]


@pytest.mark.limits
@pytest.mark.parametrize("poison", EVERY)
def test_the_rest_is_stored_judged_and_shown(server, poisoned, poison):
    lost = int(poison in poisons.FATAL)
    for _, _, answer in poisoned[poison]:
        assert answer.result().status_code == 200
        rejected = ExportTraceServiceResponse.FromString(answer.result().content).partial_success
        assert (rejected.rejected_spans, bool(rejected.error_message)) == (lost, bool(lost))
    # The loops were sent last, so the rest has been judged by the time that they are found.
    for name, size, _ in reversed(poisoned[poison]):
        expected = ["repeat"] if "looping" in name else []
        if expected:
            eventually(lambda name=name: findings(server, name))
        report = server.report(name)
        assert (name, [one["detector"] for one in report["live_findings"]]) == (name, expected)
        assert (name, [one["detector"] for one in report["findings"]]) == (name, expected)
        assert report["spans"] == size - lost
        assert report["input_tokens"] < 2000
    # The last four are loops, with the poison in a model's span and in a tool's.
    for name, _, _ in poisoned[poison][-2:]:
        assert server.get(f"/postmortems/{name}")["loops"]
        for page in ("/session", "/session/report"):
            assert server.call("GET", page, params={"id": name}).status_code == 200


@pytest.mark.limits
def test_the_lists_open(server, poisoned):
    for page in ("/", "/sessions", "/loops", "/orders", "/api/v1/sessions", "/api/v1/loops"):
        assert server.call("GET", page).status_code == 200


@pytest.mark.parametrize(
    ("spoiled", "lost"),
    [
        ('"name": "cut \\ud83d"', 0),
        ('"attributes": [{"key": "x", "value": {"doubleValue": NaN}}]', 0),
        ('"name": 5', 1),
        ('"startTimeUnixNano": -1', 1),
        ('"attributes": {"x": 1}', 1),
        ('"attributes": [{"key": "x", "value": {"intValue": 1e30}}]', 1),
        ('"attributes": [{"value": ' + '{"arrayValue": {"values": [' * 48 + "{}" + "]}}" * 48 + "}]", 1),
    ],
    ids=range(7),
)
def test_the_same_holds_in_json(server, session_id, spoiled, lost):
    made = document(Agent(session_id).loop(8).spans)
    made["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["poison"] = 0
    response = server.export(json.dumps(made).replace('"poison": 0', spoiled), "application/json")
    assert int(response.json().get("partialSuccess", {}).get("rejectedSpans", 0)) == lost
    report = server.report(session_id)
    assert (report["spans"], report["verdict"]) == (16 - lost, "kill")


def test_invalid_utf_8_in_a_resource_costs_no_span(server, session_id):
    body = protobuf(Agent(session_id).loop(2).spans, service="caf?").replace(b"caf?", b"caf\xe9")
    assert server.export(body).content == b""
    report = server.report(session_id)
    assert (report["spans"], report["services"]) == (4, ["café"])


def test_binary_results_that_differ_stay_different(server, session_id):
    agent = Agent(session_id)
    for lap in range(8):
        agent.step("read_next", {}, f"<{lap}>")
    body = protobuf(agent.spans)
    for lap in range(8):
        body = body.replace(field(0x0A, b"<%d>" % lap), field(0x0A, b"<%c>" % (0xE0 + lap)))
    assert server.export(body).content == b""
    assert server.report(session_id)["verdict"] == "ok"
