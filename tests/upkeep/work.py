"""Sessions to delete and to back up."""

import random

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.processes import eventually
from tests.traces import Agent


def research(session, marker, user=None, steps=8):
    """Its later spans are large enough for chunks."""
    agent, words = Agent(session, history=True), random.Random(session)
    agent.extra = {"user.id": user}
    agent.prompt(f"Find {marker}.")
    for page in range(steps):
        agent.step("fetch", {"page": page}, f"{marker} {words.randbytes(600).hex()}")
    return agent


def stored(server, session):
    response = server.call("GET", "/api/v1/spans", params={"session": session})
    assert response.status_code in (200, 404), response.text
    groups = ExportTraceServiceRequest.FromString(response.content).resource_spans if response.ok else []
    spans = [span for group in groups for span in group.scope_spans[0].spans]
    return sorted(spans, key=lambda span: span.end_time_unix_nano)


def ask_to_delete(server, **whose):
    response = server.call("POST", "/api/v1/deletions", json={**whose, "reason": "asked to"})
    assert response.status_code == 202, response.text
    return response.json()["id"]


def wait_until_done(server, deletion):
    eventually(lambda: server.get(f"/deletions/{deletion}")["done_at"])
