from tests.processes import complaint, eventually, free_port, loopstop
from tests.traces import Agent


def test_a_session_is_listed_killed_and_released(server, session_id):
    def command(*arguments):
        done = loopstop(*arguments, env={"LOOPSTOP_URL": server.url})
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    server.send(Agent(session_id).loop(1).spans)
    assert session_id in command("sessions")
    command("kill", session_id, "--reason", "[bold]wrong\x1b[2J")
    assert server.get("/check", session=session_id)["reason"] == "[bold]wrong\x1b[2J"
    assert "no end" in (listed := command("orders"))
    assert "[bold]wrong\\x1b[2J" in listed
    command("release", session_id)
    assert server.get("/check", session=session_id)["allow"]


def test_killing_everything_needs_a_yes_and_its_release_leaves_narrower_orders(server):
    narrow = server.kill(session="a")
    assert "add --yes" in complaint(loopstop("kill", "--all", "--url", server.url))
    assert server.get("/check")["allow"]
    assert loopstop("kill", "--all", "--yes", "--reason", "a drill", "--url", server.url).returncode == 0
    assert not server.get("/check")["allow"]
    assert "Still standing: 1 other order" in loopstop("release", "--all", "--url", server.url).stdout
    assert [order["id"] for order in server.get("/kills")] == [narrow]


def test_mistakes_are_named(server):
    assert "say whom to stop" in complaint(loopstop("kill", "--url", server.url))
    assert "the user is empty" in complaint(loopstop("pause", "--user", "", "--url", server.url))
    assert "needs a reason" in complaint(loopstop("kill", "a", "--reason", " ", "--url", server.url))
    assert "no standing order" in complaint(loopstop("release", "nope", "--url", server.url))
    assert "no server answers" in complaint(
        loopstop("kill", "a", "--reason", "x", "--url", f"http://127.0.0.1:{free_port()}")
    )


def test_killing_a_session_that_was_never_seen_says_so(server):
    done = loopstop("kill", "tpyo", "--reason", "a test", "--url", server.url)
    assert (done.returncode, "no spans of a session 'tpyo'" in done.stderr) == (0, True)


def test_an_order_on_a_service_that_no_process_has_says_so(server, session_id):
    eventually(lambda: not server.get("/reach", all=True)["early"])
    server.send(Agent(session_id).loop(1).spans, service=session_id)
    for command, service, warns in (
        ("kill", "tpyo", True),
        ("observe", "tpyo", True),
        ("kill", session_id, False),
    ):
        done = loopstop(command, "--service", service, "--reason", "a test", "--url", server.url)
        assert (done.returncode, "no process that the server knows fits" in done.stderr) == (0, warns)
