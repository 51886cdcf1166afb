import re

import pytest

from loopstop_detection.policy import Policy, PolicyError, parse_policy
from tests.processes import ROOT
from tests.traces import Agent, report


def test_a_policy_sets_thresholds_and_actions():
    loop = Agent().prompt("Go.").loop(3)
    policy = parse_policy(b'[detectors.repeat]\ntimes = 3\naction = "warn"')
    made = report(loop, policy)
    assert (made.verdict, made.findings[0].policy) == ("warn", policy.hash)
    assert policy.hash != Policy().hash
    assert report(loop.loop(9), parse_policy(b'[detectors.repeat]\naction = "off"')).verdict == "ok"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(encoding):
    assert parse_policy("[pacing]\r\nseconds = 3\r\n".encode(encoding)).pacing.seconds == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[detectors.repeat]\ntmies = 3", "unknown key detectors.repeat.tmies (the nearest is times)"),
        (b"[tools.x]\npoll = true", "unknown key tools.x.poll (the nearest is polls)"),
        (
            b"[detectors.repeat]\ntimes = 1",
            "detectors.repeat.times: Input should be greater than or equal to 2",
        ),
        (b"mode = ", "it is not valid TOML"),
        (b"mode = '\xff'", "it is not UTF-8"),
    ],
)
def test_a_mistake_is_named(content, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        parse_policy(content)


def test_the_defaults_in_the_manual_are_the_defaults():
    shown = re.search(r"```toml\n(.*?)```", (ROOT / "docs" / "detectors.md").read_text(), re.DOTALL)
    assert parse_policy(shown.group(1).encode()) == Policy()
