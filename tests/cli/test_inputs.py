import gzip
import json
import os
import pty
import re
import subprocess

import pytest

from loopstop_cli.postmortem_text import describe
from loopstop_detection.postmortem.shapes import PostMortem
from tests.processes import LOOPSTOP, analyzed, complaint, loopstop, python
from tests.traces import Agent, document, protobuf, stamped

LOOP = Agent("stuck").prompt("Go.").loop(6).spans
HEALTHY = Agent("fine").prompt("Go.").edit_and_test(2).spans


def verdicts(done):
    return {report["session_id"]: report["verdict"] for report in map(json.loads, done.stdout.splitlines())}


def test_a_folder_is_read_to_its_depth_and_strays_in_it_are_no_failure(tmp_path):
    for folder in ("in/a/b", "in/.git"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "in/README.md").write_text("[![build](badge.svg)]\n# Recordings\n")
    (tmp_path / "in/.git/old").write_bytes(protobuf(Agent("hidden").loop(1).spans))
    (tmp_path / "in/a/b/loop").write_bytes(gzip.compress(protobuf(LOOP)))
    (tmp_path / "in/a/cut").write_text(
        f"{json.dumps(document(HEALTHY))}\n\n{json.dumps(document(LOOP))[:99]}"
    )
    (tmp_path / "in/a/again").symlink_to(tmp_path / "in")
    os.mkfifo(tmp_path / "in/pipe")
    done = loopstop("analyze", "in", "--format", "jsonl", cwd=tmp_path)
    assert (done.returncode, verdicts(done)) == (0, {"stuck": "kill", "fine": "ok"})
    assert done.stderr.splitlines() == [
        "loopstop: in/a/cut: line 3 is cut short; the lines before it were read",
        "loopstop: in: passed over 1 file with no traces: README.md",
    ]


def test_a_folder_with_no_trace_or_with_a_damaged_one_is_a_failure(tmp_path):
    assert "no file in it holds OTLP traces" in complaint(loopstop("analyze", tmp_path))
    (tmp_path / "damaged").write_bytes(protobuf(LOOP)[:-9])
    assert "damaged: it is cut short" in complaint(loopstop("analyze", tmp_path))


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_standard_input_is_read_like_a_file(arguments):
    command = [*LOOPSTOP, "analyze", "--format", "jsonl", *arguments]
    done = subprocess.run(command, input=gzip.compress(protobuf(LOOP)), capture_output=True, check=True)
    assert verdicts(done) == {"stuck": "kill"}


def test_a_verdict_and_an_unreadable_file_have_exit_codes_of_their_own(tmp_path):
    (tmp_path / "loop").write_bytes(protobuf(LOOP))
    (tmp_path / "warns.toml").write_text('detectors.repeat.action = "warn"')

    def code(*arguments):
        return loopstop("analyze", "loop", *arguments, cwd=tmp_path).returncode

    assert code("--fail-on", "kill", "--format", "html") == 3
    assert code("--fail-on", "warn", "--format", "jsonl") == 3
    assert code("--fail-on", "pause", "--policy", "warns.toml") == 0
    assert code("--fail-on", "kill", "missing") == 1


def test_a_stored_session_is_judged_by_the_servers_policy_unless_another_is_given(own_server, tmp_path):
    (tmp_path / "policy.toml").write_text("detectors.repeat.times = 3")
    server = own_server("--policy", tmp_path / "policy.toml")
    server.send(stamped(Agent("a/../b").prompt("Go.").loop(4).spans))
    stored = ("--session", "a/../b", "--url", server.url)
    (report,) = analyzed(*stored)
    assert report == server.report("a/../b")
    assert (report["verdict"], len(report["live_findings"]), len(report["orders"])) == ("kill", 1, 1)
    assert [one["verdict"] for one in analyzed(*stored, "--policy", "default")] == ["ok"]
    done = loopstop("analyze", "--session", "nobody", *stored)
    assert complaint(done) == "loopstop: there is no session 'nobody'"
    servers = "\n".join(describe(PostMortem(**server.get("/postmortems/a%2F..%2Fb"))))
    assert done.stdout.strip() == re.sub(r"\x1b\[\d+m", "", servers).strip()


def test_progress_is_drawn_on_a_terminal_and_wiped_and_never_written_to_a_pipe():
    command = python("""
        import time
        from loopstop_cli.meter import Meter
        with Meter() as meter:
            time.sleep(0.6)
            meter.show("Reading \\x1b[2J", 0.5)
    """)
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", 0) as screen, os.fdopen(theirs, "wb") as terminal:
        assert subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True).stdout == b""
        drawn = b""
        while drawn.count(b"\x1b[K") < 2:
            drawn += screen.read(1000)
    assert drawn == b"\r\x1b[K 50% Reading \\x1b[2J\r\x1b[K"
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
