import pytest

import loopstop
from loopstop_detection import replay
from loopstop_detection.dialects import read_step
from loopstop_detection.policy import parse_policy
from loopstop_processor.otlp.files import read_file


@pytest.fixture
def under(tmp_path):
    """Starts Loopstop under a policy. What it returns replays the recording, to the same findings."""

    def start(text="", **settings):
        policy, path = tmp_path / "policy.toml", tmp_path / "guarded.jsonl"
        policy.write_text(text)
        loopstop.init(policy=policy, record=path, service="tests", **settings)

        def report():
            steps = [read_step(received.span) for received in read_file(path, pytest.fail).spans]
            (made,) = replay.analyze(steps, parse_policy(text.encode()))
            assert [(f.id, f.after_llm_calls, f.after_tool_calls) for f in made.findings] == [
                (f.id, f.after_llm_calls, f.after_tool_calls) for f in made.live_findings
            ]
            return made

        report.path = path
        return report

    return start
