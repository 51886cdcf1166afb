from tests.processes import complaint, free_port, loopstop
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
    assert "[bold]wrong\\x1b[2J" in command("orders")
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
    assert "no standing order" in complaint(loopstop("release", "nope", "--url", server.url))
    assert "no server answers" in complaint(
        loopstop("kill", "a", "--reason", "x", "--url", f"http://127.0.0.1:{free_port()}")
    )


def test_killing_a_session_that_was_never_seen_says_so(server):
    done = loopstop("kill", "tpyo", "--reason", "a test", "--url", server.url)
    assert (done.returncode, "no spans of a session 'tpyo'" in done.stderr) == (0, True)
