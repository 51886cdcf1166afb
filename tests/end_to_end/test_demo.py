import re
import signal

import pytest
import requests

from tests.processes import loopstop


def test_the_demo_shows_each_agents_end_and_serves_until_interrupted(spawn, tmp_path):
    demo = spawn(
        "demo", env={"TMPDIR": str(tmp_path), "XDG_DATA_HOME": str(tmp_path), "LOOPSTOP_POLICY": "mine"}
    )
    shown = ""
    while "Ctrl-C" not in shown:
        line = demo.stdout.readline()
        assert line, shown + demo.stderr.read()
        shown += line
    assert "the model is scripted" in shown
    assert {
        name: end for end, name in re.findall(r"^(finished|stopped) +(\w+), after", shown, re.MULTILINE)
    } == {
        **dict.fromkeys(["researcher", "coder"], "finished"),
        **dict.fromkeys(["searcher", "planner", "reviewer"], "stopped"),
    }
    assert "confirmed by planner and reviewer" in shown
    url = re.search(r"http://[\d.:]+", shown).group()
    assert "planner, reviewer" in loopstop("sessions", "--url", url).stdout

    demo.send_signal(signal.SIGINT)
    assert (demo.communicate(timeout=60)[1], demo.returncode) == ("", 0)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(requests.ConnectionError):
        requests.get(f"{url}/healthz", timeout=10)
