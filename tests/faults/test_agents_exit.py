"""Each agent ends at once after its last call, while that span is still waiting for company."""

import signal
import subprocess

import pytest

from tests.processes import python

pytestmark = pytest.mark.faults


@pytest.fixture
def ended(server, session_id):
    def run(ending, before=""):
        source = f"""
            import os, signal, sys, time, loopstop, requests
            {before}
            loopstop.init(url="{server.url}", service="{session_id}")
            read = loopstop.tool(name="read")(lambda page: f"Chapter {{page}}.")
            with loopstop.session("{session_id}"):
                read(1)
                read(2)
                {ending}
        """
        done = subprocess.run(python(source), capture_output=True, text=True, timeout=60)
        return done, server.report(session_id)

    return run


@pytest.mark.parametrize(
    ("ending", "exit_code"),
    [
        ("pass", 0),
        ("1 / 0", 1),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("signal.raise_signal(signal.SIGTERM); time.sleep(60)", -signal.SIGTERM),
    ],
)
def test_an_agent_sends_its_last_spans_and_ends_as_it_would_have(ended, ending, exit_code):
    done, report = ended(ending)
    assert (done.returncode, report.get("tool_calls")) == (exit_code, 2), done.stderr


def test_an_agent_that_an_order_stops_sends_the_record_of_that(ended, server, session_id):
    order = {"match": {"service": session_id}, "reason": "a drill"}
    done, report = ended(
        f"requests.post('{server.url}/api/v1/kills', json={order}); "
        "[(read(page), print(page), time.sleep(0.2)) for page in range(3, 200)]"
    )
    assert "AgentKilled" in done.stderr
    assert [stop["reason"] for stop in report["stops"]] == ["a drill (ordered by api)"]
    assert report["tool_calls"] == 2 + len(done.stdout.split())


def test_the_hosts_own_handler_of_sigterm_is_left_in_place(ended):
    done, report = ended(
        "signal.raise_signal(signal.SIGTERM)", before="signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))"
    )
    assert (done.returncode, report["tool_calls"]) == (7, 2)


def test_a_later_handler_may_call_the_one_that_it_replaced_and_go_on(ended):
    done, report = ended(
        "was = signal.signal(signal.SIGTERM, lambda *given: was(*given)); "
        "signal.raise_signal(signal.SIGTERM); read(3)"
    )
    assert (done.returncode, report["tool_calls"]) == (0, 3)


def test_a_forked_child_is_ended_by_sigterm_as_before(ended):
    done, _ = ended(
        "os.wait() if os.fork() else (print(signal.getsignal(signal.SIGTERM).name, flush=True), os._exit(0))"
    )
    assert done.stdout == "SIG_DFL\n", done.stderr
