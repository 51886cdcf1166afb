"""Agents that know nothing of Loopstop, in several processes under `loopstop run`."""

import socket

import requests

from loopstop.testing import call, say
from tests.end_to_end.test_stops import hand_back, paced_by_the_server
from tests.processes import analyzed, eventually, loopstop, python

LOOP = """
    import json, sys, openai

    def work(name, task, tool):
        client, messages = openai.OpenAI(), [{"role": "user", "content": task}]
        create = client.chat.completions.create
        while (reply := create(model=name, messages=messages).choices[0].message).tool_calls:
            result = tool(**json.loads(reply.tool_calls[0].function.arguments))
            messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": result}]
        return reply.content
"""
SERVICE = python(
    LOOP
    + """
    import fastapi, requests, socket, uvicorn

    name, own, other = sys.argv[1:]
    app = fastapi.FastAPI(telemetry=dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False))

    def ask_colleague(message):
        return requests.post(f"http://127.0.0.1:{other}/", params={"task": message}).text

    @app.post("/")
    def take(task: str):
        return work(name, task, ask_colleague)

    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(own))])
"""
)


def test_two_unchanged_services_that_delegate_to_each_other_are_one_session_and_are_stopped(
    server, scripted, spawn, session_id
):
    looping = paced_by_the_server(server, hand_back, enough=8)
    model = scripted(lambda request: say("Hello.") if request.prompt == "Greet." else looping(request))
    names = [f"planner-{session_id}", f"reviewer-{session_id}"]
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        urls = [f"http://127.0.0.1:{listener.getsockname()[1]}/" for listener in (first, second)]
        for name, own, other in zip(names, (first, second), (second, first), strict=True):
            command = (*SERVICE, name, own.fileno(), other.getsockname()[1])
            options = ("--service", name, "--url", server.url)
            spawn("run", *options, "--", *command, env=model.environment, pass_fds=[own.fileno()])

    assert requests.post(urls[0], params={"task": "Begin."}, timeout=120).status_code == 500
    made = len(model.requests)
    assert made in (7, 8)
    (order,) = server.get("/kills")
    assert "passed the same work back and forth 3 times" in order["reason"]
    eventually(lambda: {one["service"] for one in server.acknowledged(order["id"], "stopped")} == set(names))
    eventually(lambda: server.report(order["match"]["session"])["llm_calls"] == made)
    assert len([one for one in server.get("/sessions") if set(names) & set(one["services"])]) == 1
    assert [requests.post(url, params={"task": "Greet."}, timeout=60).json() for url in urls] == [
        "Hello."
    ] * 2


def test_an_unchanged_agent_and_the_one_that_it_runs_as_a_command_are_one_session(scripted, tmp_path):
    child = python(LOOP + "    print(work('child', 'Plan.', None), work('child', 'Do.', None))")
    parent = python(
        LOOP
        + f"""
    import subprocess
    print(work("parent", "Delegate.", lambda: subprocess.check_output({child!r}, text=True)))
"""
    )
    model = scripted(
        lambda request: call("run") if (request.model, request.step) == ("parent", 0) else say(request.prompt)
    )
    done = loopstop("run", "--record", tmp_path / "trace", "--", *parent, env=model.environment)
    assert (done.returncode, done.stderr) == (0, "")
    (report,) = analyzed(tmp_path / "trace")
    assert (report["verdict"], report["llm_calls"]) == ("ok", 4)
