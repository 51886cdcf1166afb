import json

import pytest

from loopstop_detection.postmortem.shapes import PostMortem
from tests.history.archive import looping, working
from tests.processes import eventually, loopstop


def test_a_loop_leads_from_its_row_to_its_sessions_and_their_post_mortems(server, session_id):
    def command(*arguments):
        done = loopstop(*arguments, "--url", server.url)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    service, stuck = f"{session_id}\x1b[2J", f"{session_id}/stuck"
    server.send(looping(stuck).spans + working(session_id).spans, service=service)
    (group,) = eventually(lambda: server.get("/loops", service=service))
    assert json.loads(command("loops", "--service", service, "--since", "2d", "--json")) == [group]
    table = command("loops", "--service", service)
    assert all(part in table for part in (group["fingerprint"], "770 tokens, 14 steps"))
    assert "\x1b" not in table
    (row,) = json.loads(command("sessions", "--fingerprint", group["fingerprint"], "--json"))
    assert (row["session_id"], row["live_verdict"]) == (stuck, "kill")
    assert command("sessions", session_id, "--verdict", "warn") == "No session matches.\n"
    made = PostMortem.model_validate(server.get(f"/postmortems/{stuck}"))
    assert (made.summary, len(made.steps), len(made.report.live_findings)) == (
        group["example_summary"],
        16,
        1,
    )
    (first,) = server.get("/sessions", service=service, limit=1)
    (second,) = server.get("/sessions", service=service, before=first["cursor"])
    assert {first["session_id"], second["session_id"]} == {stuck, session_id}


def test_a_session_with_no_steps_has_a_post_mortem_and_an_unknown_one_has_none(server, session_id):
    assert server.call("GET", f"/api/v1/postmortems/{session_id}").status_code == 404
    server.send([working(session_id).span("set up", {})])
    assert server.get(f"/postmortems/{session_id}")["steps"] == []


@pytest.mark.parametrize(
    "query",
    [
        "sessions?before=yesterday",
        "sessions?verdict=killed",
        "sessions?since_seconds=nan",
        "sessions?servce=billing",
        f"sessions?q={'x' * 1001}",
        "loops?since_seconds=-1",
        "loops?limit=0",
    ],
    ids=lambda query: query[:30],
)
def test_a_bad_filter_is_refused_by_name(server, query):
    response = server.call("GET", f"/api/v1/{query}")
    assert response.status_code == 422
    assert query.partition("?")[2].partition("=")[0] in response.json()["detail"]
