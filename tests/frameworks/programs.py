"""Agents in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

from loopstop.testing import ScriptedModel, call, say

ROOT = Path(__file__).parents[2]
STOPPED = "Loopstop stopped this agent: search_web ran 5 times with the same arguments and result.\n"


def _on_a_looping_model(*arguments, cwd=ROOT):
    with ScriptedModel([call("search_web", query="Acme revenue")] * 20 + [say("I give up.")]) as model:
        environment = os.environ | model.environment
        ended = subprocess.run(
            [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
        )
    return ended, len(model.requests)


def assert_example_is_stopped(example):
    ended, requests = _on_a_looping_model(
        "-m", "loopstop_cli", "run", "--", sys.executable, f"examples/{example}"
    )
    assert (ended.stderr, ended.returncode, requests) == (STOPPED, 3, 5)


def run_program(source, cwd=ROOT):
    """The lines that it prints. It must end well, and complain of nothing."""
    ended, _ = _on_a_looping_model("-c", source, cwd=cwd)
    assert (ended.stderr.replace(STOPPED, ""), ended.returncode) == ("", 0)
    return ended.stdout.splitlines()
