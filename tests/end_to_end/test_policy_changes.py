import json
import signal
import time

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

from loopstop.testing import call, say
from tests import processes
from tests.api.test_alerts import SECRET
from tests.processes import Server, complaint, eventually, python, serving
from tests.traces import Agent, stamped

pytestmark = pytest.mark.fleet

# Reads page after page. Where it is told to, it waits for some words, and then until its rules hold them.
READER = python("""
    import json, sys, time
    import loopstop, openai

    client, messages = openai.OpenAI(), [{"role": "user", "content": "Read the book."}]
    with loopstop.session(sys.argv[1]):
        while True:
            reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
            if not reply.tool_calls:
                break
            (asked,) = reply.tool_calls
            page = json.loads(asked.function.arguments)["page"]
            if str(page) in sys.argv[2:]:
                print("waiting", flush=True)
                words, deadline = input(), time.monotonic() + 60
                while words not in loopstop.prompt_rules() and time.monotonic() < deadline:
                    time.sleep(0.02)
                print("going on", flush=True)
            messages += [reply, {"role": "tool", "tool_call_id": asked.id, "content": f"Page {page}"}]
""")
FORKER = python("""
    import os
    import loopstop

    def calls():
        read = loopstop.tool(lambda page: f"Page {page}")
        with loopstop.session(str(os.getpid())):
            for page in range(40):
                try:
                    read(page)
                except loopstop.BudgetExceeded:
                    break
        print(page, flush=True)

    calls()
    input()
    if os.fork():
        os.wait()
    else:
        calls()
""")


def steps(number):
    return f"[budgets.run]\nsteps = {number}\n"


def push(server, text, reason="a test"):
    response = server.call("PUT", "/api/v1/policy", json={"text": text, "reason": reason})
    assert response.status_code == 200, response.text
    return response.json()


def command(server, *arguments):
    done = processes.loopstop(*arguments, "--url", server.url)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    running = Server(tmp_path_factory.mktemp("policy")).start()
    yield running
    assert running.stop() == 0


@pytest.fixture
def reader(spawn, scripted, session_id):
    def start(url, *options, waits_at=(), pages=40):
        model = scripted([*(call("read", page=page) for page in range(1, pages + 1)), say("Done.")])
        arguments = ("--url", url, *options, "--", *READER, session_id, *waits_at)
        process = spawn("run", *arguments, env=model.environment)
        if waits_at:
            assert process.stdout.readline() == "waiting\n"
        return process, model

    return start


def tell(process, words):
    print(words, file=process.stdin, flush=True)
    assert process.stdout.readline() == "going on\n"


def end_of(process, model):
    errors = process.communicate(timeout=120)[1]
    assert "Traceback" not in errors
    return process.returncode, len(model.requests)


def test_raising_a_budget_saves_the_running_job_and_what_it_has_used_still_counts(
    server, reader, session_id, tmp_path
):
    push(server, steps(4))
    process, model = reader(server.url, waits_at=[3])
    (tmp_path / "raised.toml").write_text(steps(13))
    said = command(server, "policy", "push", tmp_path / "raised.toml", "--reason", "the nightly job")
    assert "budgets.run.steps 4 -> 13" in said
    tell(process, "13")
    assert end_of(process, model) == (3, 13)

    report, current = server.report(session_id), server.get("/policy")
    found = {(one["after_llm_calls"], one["policy"]) for one in report["findings"] + report["live_findings"]}
    assert found == {(13, current["hash"])}
    (entry,) = [one for one in server.get("/audit") if one["reason"] == "the nightly job"]
    assert (entry["action"], entry["author"], "4 -> 13" in entry["detail"]) == (
        "policy",
        current["author"],
        True,
    )


def test_an_agent_with_a_policy_of_its_own_keeps_it(server, reader, tmp_path):
    push(server, 'mode = "observe"\n' + steps(2))
    (tmp_path / "own.toml").write_text(steps(5))
    assert end_of(*reader(server.url, "--policy", tmp_path / "own.toml")) == (3, 5)


def test_the_servers_policy_holds_on_top_of_an_agents_own(server, reader, session_id):
    push(server, steps(2))
    assert end_of(*reader(server.url, "--policy", "default", pages=1000))[0] == 3
    assert [order["detector"] for order in server.report(session_id)["orders"]] == ["budget_steps"]


def test_an_agent_that_is_told_to_observe_does_so_under_the_servers_policy(server, reader, session_id):
    push(server, steps(2))
    assert end_of(*reader(server.url, "--observe", pages=5)) == (0, 6)
    report = server.report(session_id)
    assert ([one["detector"] for one in report["live_findings"]], report["orders"]) == (["budget_steps"], [])


def test_a_running_agent_goes_from_observing_to_enforcing(server, reader):
    push(server, 'mode = "observe"\n' + steps(2))
    process, model = reader(server.url, waits_at=[4])
    push(server, steps(13))
    tell(process, "13")
    assert end_of(process, model) == (3, 13)


def test_the_server_judges_another_senders_running_session_by_the_new_policy(server, session_id):
    agent = Agent(session_id).prompt("Go.").edit_and_test(4)
    spans = stamped(agent.spans)
    push(server, steps(4))
    server.send(spans[:6])
    push(server, steps(7))
    server.send(spans[6:])
    (finding,) = eventually(lambda: server.report(session_id)["live_findings"])
    assert (finding["after_llm_calls"], server.get("/check", session=session_id)["allow"]) == (7, False)


def test_a_change_can_be_undone_and_what_status_prints_can_be_pushed(server, tmp_path):
    good = push(server, f"# Für 搜索\n{steps(50)}")
    undo = command(server, "policy", "push", "strict", "--reason", "a slip").split("To undo: loopstop ")[1]
    restored = json.loads(command(server, *undo.split(), "--json"))
    assert (restored["version"], restored["text"]) == (good["version"] + 2, good["text"])
    assert push(server, good["text"], "a retry") == restored
    assert "a slip" in command(server, "policy", "history")
    assert push(server, command(server, "policy", "status"))["hash"] == good["hash"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("", {"text": "[budgets.run]\nstep = 3"}, 422, "the nearest is steps"),
        ("", {"text": "\ufeff# Nothing\n"}, 422, "no settings"),
        ("", {"text": "\ufeff\ufeff"}, 422, "not valid TOML"),
        ("", {"text": "a = " + "[" * 5000}, 422, "nested"),
        ("", {"text": "mode = '\ud800'"}, 422, "text"),
        ("", {"text": "#" + "é" * 200_000}, 422, "larger than"),
        ("", {"text": steps(3), "reason": " "}, 422, "reason"),
        ("/restore", {"version": 10_000}, 404, "no version 10000"),
        ("/restore", {"version": 2**70}, 422, "version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_cause_and_changes_nothing(server, path, body, status, cause):
    before = server.get("/policy")
    response = server.call("POST" if path else "PUT", f"/api/v1/policy{path}", json={"reason": "r", **body})
    assert (response.status_code, cause in response.json()["detail"]) == (status, True)
    assert server.get("/policy") == before


def test_the_command_names_a_missing_file(server):
    done = processes.loopstop("policy", "push", "nowhere.toml", "--reason", "r", "--url", server.url)
    assert "nowhere.toml is no file and no preset" in complaint(done)


def test_an_agent_and_its_forked_child_keep_the_policy_while_the_server_is_away(own_server, spawn):
    server = own_server()
    push(server, "budgets.run.tool_calls = 6")
    process = spawn("run", "--url", server.url, "--", *FORKER)
    assert process.stdout.readline() == "6\n"
    server.stop(signal.SIGKILL)
    assert process.communicate("\n", timeout=120)[0] == "6\n"
    assert server.start().get("/policy")["text"] == "budgets.run.tool_calls = 6"


def test_an_edit_of_the_file_reaches_a_running_agent_and_people_hear_of_it_and_of_a_bad_one(
    own_server, reader, tmp_path
):
    app, told, path = FastAPI(), [], tmp_path / "policy.toml"

    @app.post("/signed")
    async def signed(request: Request):
        told.extend((await request.json())["data"])

    @app.post("/slack")
    async def slack(request: Request):
        told.append({"type": "slack", "message": (await request.body()).decode()})

    def heard(kind):
        return " ".join(one["message"] for one in told if one["type"] == kind)

    path.write_text(steps(4))
    with serving(app) as url:
        hooks = {"WEBHOOK_URL": f"{url}/signed", "WEBHOOK_SECRET": SECRET, "SLACK_URL": f"{url}/slack"}
        server = own_server("--policy", path, env={f"LOOPSTOP_{key}": value for key, value in hooks.items()})
        process, model = reader(server.url, waits_at=[3])
        path.write_text("")
        assert "no settings" in eventually(lambda: server.get("/policy")["refused"])["cause"]
        assert "loopstop_policy_file_refused 1.0" in server.call("GET", "/metrics").text
        assert "REFUSED" in command(server, "policy", "status")
        path.write_text(steps(13))
        tell(process, "13")
        assert end_of(process, model) == (3, 13)
        assert "loopstop_policy_file_refused 0.0" in server.call("GET", "/metrics").text

        path.write_text(steps(21).strip())
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.get("/policy")["changes"] == "budgets.run.steps 13 -> 21")
        assert server.stop() == 0
    assert ("no settings" in heard("refuse"), "4 -> 13" in heard("policy")) == (True, True)
    assert "loopstop policy restore 1" in heard("slack")


@pytest.mark.parametrize(
    ("event", "is_ordered"), [({"text": "tools.read.is_harmless = true"}, False), (["another shape"], True)]
)
def test_an_agent_leaves_a_policy_that_it_cannot_read_to_the_server(scripted, event, is_ordered):
    newer = FastAPI()
    order = {"id": "1", "match": {"all": True}, "reason": "a loop", "author": "it", "detector": "repeat"}
    orders = [{**order, "created_at": "2026-01-01T00:00:00Z"}] * is_ordered

    @newer.get("/api/v1/push")
    def stream():
        events = {"policy": event, "standing": {"now": time.time(), "orders": orders}}
        lines = [f"event: {name}\ndata: {json.dumps(data)}\n\n" for name, data in events.items()]
        return StreamingResponse(iter(lines), media_type="text/event-stream")

    model = scripted([call("search_web", query="acme")] * 8 + [say("Done.")])
    with serving(newer) as url:
        done = processes.loopstop("run", "--url", url, "--", *processes.AGENT, env=model.environment)
    assert (done.returncode, len(model.requests)) == ((3, 0) if is_ordered else (0, 9))
    assert done.stderr.count("cannot read its server's policy") == 1


def test_the_status_says_which_policy_each_service_holds(fleet_under):
    fleet = fleet_under("")
    for worker in (fleet.worker("follower"), fleet.worker("loner", "--policy", "default")):
        assert worker.do("Greet") == "Done."

    def held():
        return {one["service"]: one["version"] for one in fleet.server.get("/policy")["holders"]}

    eventually(lambda: held() == {"follower": 1, "loner": None})
    push(fleet.server, steps(99))
    eventually(lambda: held() == {"follower": 2, "loner": None})
    status = command(fleet.server, "policy", "status")
    assert "follower (1 process) holds this version" in status
    assert "loner (1 process) holds a policy of its own" in status
