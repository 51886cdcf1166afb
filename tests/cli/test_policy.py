from loopstop_detection.policy import parse_policy
from tests.processes import complaint, loopstop


def test_show_prints_a_file_that_gives_the_same_policy(tmp_path):
    text = 'extends = "strict"\nprices."a.b" = {input = 1, output = 2}\n'
    text += '[tools."搜索"]\nbudgets.run.same_tool = "off"'
    (tmp_path / "p.toml").write_text(text, encoding="utf-8")
    shown = loopstop("policy", "show", tmp_path / "p.toml").stdout
    assert parse_policy(shown.encode()).hash == parse_policy(text.encode()).hash
    assert "steps = 25" in shown


def test_check_passes_a_preset_and_names_a_typo(tmp_path):
    assert "tight is a valid policy" in loopstop("policy", "check", "tight").stdout
    (tmp_path / "p.toml").write_text("[detectors.repaet]")
    assert "detectors.repaet (the nearest is repeat)" in complaint(
        loopstop("policy", "check", tmp_path / "p.toml")
    )
