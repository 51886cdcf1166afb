"""Real processes and sockets. What shows a stop is the count of requests at the scripted model."""

import socket
import sys
import threading

from loopstop.testing import call, say
from tests.processes import AGENT, SENTENCE, analyzed, eventually, loopstop, python


def test_a_local_stop_is_traced_stored_and_counted_once(server, scripted, tmp_path, session_id):
    model = scripted([call("search_web", query="acme")] * 30 + [say("I give up.")])
    options = ("--url", server.url, "--service", session_id, "--record", tmp_path / "trace")
    done = loopstop("run", *options, "--", *AGENT, env=model.environment)
    assert (done.returncode, done.stderr, len(model.requests)) == (3, SENTENCE + "\n", 5)
    (tmp_path / "policy.toml").write_text(server.get("/policy")["text"])
    (recorded,) = analyzed(tmp_path / "trace", "--policy", tmp_path / "policy.toml")
    stored = server.report(recorded["session_id"])
    assert {key: stored[key] for key in recorded} == recorded
    assert (len(stored["live_findings"]), len(stored["stops"]), len(stored["orders"])) == (1, 1, 1)


def test_an_operator_stops_a_healthy_agent_and_no_new_one_starts_until_the_release(server, scripted, spawn):
    ordered = threading.Event()

    def script(request):
        if request.step == 3:
            ordered.wait(60)
        return call("search_web", query=f"page {request.step}") if request.step < 10 else say("Done.")

    model = scripted(script)
    environment = model.environment | {"LOOPSTOP_URL": server.url}
    running = spawn("run", "--", *AGENT, env=environment)
    eventually(lambda: len(model.requests) == 4)
    loopstop("kill", "--all", "--yes", "--reason", "a drill", env=environment)
    (order,) = server.get("/kills")
    eventually(lambda: server.acknowledged(order["id"], "received"))
    assert server.acknowledged(order["id"], "stopped") == []
    ordered.set()
    output, errors = running.communicate(timeout=60)
    assert (running.returncode, output.count("searching"), len(model.requests)) == (3, 3, 4)
    assert errors.startswith("Loopstop stopped this agent: a drill")
    assert len(server.acknowledged(order["id"], "stopped")) == 1

    assert (loopstop("run", "--", *AGENT, env=environment).returncode, len(model.requests)) == (3, 4)
    loopstop("release", "--all", env=environment)
    assert (loopstop("run", "--", *AGENT, env=environment).returncode, len(model.requests)) == (0, 15)


def paced_by_the_server(server, reply, enough):
    """A script that is slower than the server, as a real model is, so that counts do not hang on timing.

    It answers once the calls before are stored and, from its `enough`th request on, once both agents hold an
    order.
    """
    requests = []

    def stored_calls():
        own = [one["session_id"] for one in server.get("/sessions") if requests[0].model in one["services"]]
        return server.report(own[0])["llm_calls"] if own else 0

    def script(request):
        requests.append(request)
        eventually(lambda: stored_calls() == len(requests) - 1)
        if len(requests) >= enough:
            (order,) = eventually(lambda: server.get("/kills"))
            eventually(
                lambda: len({one["process"] for one in server.acknowledged(order["id"], "received")}) == 2
            )
        return reply(request)

    return script


def start_colleagues(spawn, environment):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [
            spawn(
                *("run", "--service", name, "--", sys.executable, "-m", "loopstop_cli.demo.colleague"),
                *(name, own.fileno(), other.getsockname()[1], *task),
                env=environment,
                pass_fds=[own.fileno()],
            )
            for name, own, other, task in (
                ("planner", first, second, ["Begin."]),
                ("reviewer", second, first, []),
            )
        ]


def hand_back(request):
    return call("ask_colleague", message=f"This is not for {request.model}.")


def test_two_processes_that_delegate_to_each_other_are_stopped_by_a_pushed_order(server, scripted, spawn):
    model = scripted(paced_by_the_server(server, hand_back, enough=8))
    planner, reviewer = start_colleagues(spawn, model.environment | {"LOOPSTOP_URL": server.url})
    sentence = "Loopstop stopped this agent: planner and reviewer passed the same work back and forth 3 times"
    assert planner.communicate(timeout=60)[1].startswith(sentence)
    assert reviewer.communicate(timeout=60)[1].startswith(sentence)
    assert planner.returncode == 3
    assert len(model.requests) in (7, 8)
    (order,) = server.get("/kills")
    assert {one["service"] for one in server.acknowledged(order["id"], "stopped")} == {"planner", "reviewer"}
    report = server.report(order["match"]["session"])
    assert (report["verdict"], report["llm_calls"]) == ("kill", len(model.requests))


def test_without_the_server_neither_process_sees_that_loop(scripted, spawn):
    model = scripted(
        lambda request: hand_back(request) if len(model.requests) < 30 else say(str(len(model.requests)))
    )
    planner, _ = start_colleagues(spawn, model.environment)
    assert planner.communicate(timeout=60)[1] == ""
    assert len(model.requests) == 59


def test_processes_that_share_only_a_session_id_are_stopped_too(server, scripted, spawn, session_id):
    relay = python(f"""
        import sys, loopstop, openai
        client = openai.OpenAI()
        for line in sys.stdin:
            messages = [{{"role": "user", "content": line}}]
            with loopstop.session({session_id!r}):
                response = client.chat.completions.create(model=sys.argv[1], messages=messages)
            print(response.choices[0].message.content, flush=True)
    """)
    model = scripted(paced_by_the_server(server, lambda request: say(f"Not for {request.model}."), enough=9))
    environment = model.environment | {"LOOPSTOP_URL": server.url}
    pair = [spawn("run", "--service", name, "--", *relay, name, env=environment) for name in ("a", "b")]
    message, turns = "Begin.\n", 0
    while message and turns < 30:
        speaker = pair[turns % 2]
        speaker.stdin.write(message)
        speaker.stdin.flush()
        message, turns = speaker.stdout.readline(), turns + 1
    assert speaker.wait(60) == 3, speaker.stderr.read()
    assert len(model.requests) <= 9
