import re

import pytest

from loopstop.testing import call
from loopstop_detection.policy import Policy, parse_policy
from tests.processes import ROOT

SKILL, GUARDS = ROOT / "skills" / "loopstop" / "SKILL.md", ROOT / "docs" / "guards.md"


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    assert found
    return found


def test_the_skill_is_in_the_agent_skills_format():
    before, header, body = SKILL.read_text().split("---\n", 2)
    # One colon a line keeps each value a plain YAML scalar.
    fields = dict(line.split(": ") for line in header.splitlines())
    assert (before, fields["name"]) == ("", SKILL.parent.name)
    assert set(fields) <= {"name", "description", "license", "compatibility"}
    assert 0 < len(fields["description"]) <= 1024
    assert len(body.splitlines()) < 500


def test_the_skills_examples_run(scripted, monkeypatch, capsys):
    for name, value in scripted([call("search", query="Acme")]).environment.items():
        monkeypatch.setenv(name, value)
    names = {}
    exec("\n".join(examples(SKILL, "python")), names)
    names["test_the_agent_is_stopped_when_it_takes_the_bait"]()
    assert capsys.readouterr().out.splitlines() == [
        "Stopped: search ran 5 times with the same arguments and result",
        "Rows left: 0",
        "Guard: the agent reported progress of 0, under the least allowed of 0.1",
    ]


@pytest.mark.parametrize("example", examples(GUARDS, "python"), ids=lambda _: "example")
def test_the_manuals_examples_run_and_their_assertions_hold(example):
    exec(example, {})


@pytest.mark.parametrize("page", [SKILL, GUARDS], ids=lambda page: page.name)
def test_each_policy_shown_is_valid_and_changes_something(page):
    assert Policy() not in [parse_policy(example.encode()) for example in examples(page, "toml")]
