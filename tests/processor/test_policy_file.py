import os
from contextlib import closing

import pytest

from loopstop_processor import audit
from loopstop_processor.control_file import ControlFile
from loopstop_processor.errors import CannotStart
from loopstop_processor.policy_book import PolicyBook
from loopstop_processor.policy_file import PolicyFile

GOOD = "[budgets.run]\nsteps = 5000\n\n[tools.status]\npolls = true\n"
RAISED = GOOD.replace("5000", "9000")


class Place:
    """A server's data and its policy's file. The test takes the looks that a thread would."""

    def __init__(self, folder, control):
        self.folder, self.control, self.path = folder, control, folder / "policy.toml"
        self.path.write_text(GOOD)

    def start(self, name=None):
        self.book = PolicyBook(self.control)
        self.file = PolicyFile(name or str(self.path), self.book)
        return self.steps

    def settle(self):
        for _ in range(3):
            self.file.look()
        return self.steps

    def replace(self, text):
        (self.folder / "new").write_text(text)
        (self.folder / "new").replace(self.path)

    @property
    def steps(self):
        return self.book.policy.budgets.run.steps

    @property
    def audited(self):
        return [entry.action for entry in reversed(audit.read(self.control, 100))]


@pytest.fixture
def place(tmp_path):
    with closing(ControlFile(tmp_path / "control")) as control:
        made = Place(tmp_path, control)
        made.start()
        yield made


def test_an_edit_is_taken_up_and_the_audit_log_says_what_changed(place):
    place.path.write_text(RAISED)
    assert place.settle() == 9000
    (entry,) = audit.read(place.control, 100)
    assert (entry.author, entry.detail) == (f"file:{place.path}", "version 2: budgets.run.steps 5000 -> 9000")


def test_the_moments_of_a_save_pass_unremarked(place):
    for moment in (place.path.unlink, place.path.touch, lambda: place.path.write_text(RAISED[:23] + "\n")):
        moment()
        place.file.look()
    place.replace(RAISED)
    assert (place.settle(), place.audited) == (9000, ["policy"])


def test_a_link_that_is_swapped_as_kubernetes_does_is_followed(place):
    for name, text in (("..1", GOOD), ("..2", RAISED)):
        (place.folder / name).mkdir()
        (place.folder / name / "policy.toml").write_text(text)
    (place.folder / "..data").symlink_to("..1")
    place.path.unlink()
    place.path.symlink_to("..data/policy.toml")
    assert place.start() == 5000
    (place.folder / "..next").symlink_to("..2")
    (place.folder / "..next").replace(place.folder / "..data")
    assert place.settle() == 9000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no settings"),
        (b"# To do\n", "no settings"),
        (b"[budgets.run]\nsteps = 9", "no line break"),
        (b"[budgets.run]\nsteps = 5000\n", "only the start"),
        (b"[budgets.run\n", "not valid TOML"),
        (b"[budgets.run]\nstep = 9\n", "the nearest is steps"),
        (b"budgets.run.steps = " + b"9" * 5000 + b"\n", "too long"),
        (b"pacing.seconds = 1e300\n", "pacing.seconds: Input should be at most"),
        (b"\xe9\n", "not UTF-8"),
        (b"\0" * 40, "not valid TOML"),
        (b"#" * 300_000, "larger than"),
        (None, "no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_edit_is_refused_once_and_the_old_policy_stays_also_over_a_restart(place, content, cause):
    before = place.book.policy.hash
    place.path.unlink() if content is None else place.path.write_bytes(content)
    place.settle()
    assert (place.book.policy.hash, cause in place.book.refused.cause, place.audited) == (
        before,
        True,
        ["refuse"],
    )
    place.start()
    assert (place.book.policy.hash, cause in place.book.refused.cause) == (before, True)
    place.path.write_text(RAISED)
    assert (place.settle(), place.book.refused) == (9000, None)


def test_no_cut_of_a_file_that_is_written_again_changes_the_policy(place):
    for length in range(len(GOOD)):
        place.path.write_text(GOOD[:length])
        place.settle()
    assert place.book.current.version == 1


@pytest.mark.parametrize("how", ["replaced", "reloaded", "ended with a comment"])
def test_the_end_of_a_file_can_be_removed_on_purpose(place, how):
    shorter = GOOD[: GOOD.index("[tools")]
    (place.replace if how == "replaced" else place.path.write_text)(shorter + "# End" * ("comment" in how))
    place.file.look(trusted=True) if how == "reloaded" else place.settle()
    assert (place.book.policy.tools, place.book.refused) == ({}, None)


def test_a_missing_line_break_is_no_matter_where_nothing_can_have_been_lost(place):
    place.path.write_text(GOOD.strip())
    place.settle()
    place.path.write_text(GOOD)
    place.settle()
    place.replace(RAISED.strip())
    assert (place.settle(), place.audited) == (9000, ["policy"])


def test_a_pushed_policy_stands_until_the_file_says_something_new(place):
    place.book.change("budgets.run.steps = 7", "push", "ann", "a drill")
    os.utime(place.path)
    place.replace(f"# The same.\n{GOOD}")
    place.file.look(trusted=True)
    assert (place.settle(), place.start()) == (7, 7)
    place.path.write_text(RAISED)
    assert place.start() == 9000
    place.book.change("budgets.run.steps = 7", "push", "ann", "a drill")
    assert place.start("strict") == 25


def test_a_bad_file_that_has_never_given_a_policy_keeps_the_server_from_starting(place):
    (place.folder / "other.toml").write_text("mode = 3\n")
    with pytest.raises(CannotStart, match=r"other\.toml: mode: "):
        place.start(str(place.folder / "other.toml"))


def test_a_policy_kept_by_a_newer_version_gives_way_to_the_file(place):
    place.book.change("budgets.run.steps = 7", "push", "ann", "a drill")
    with place.control.held() as db, db:
        db.execute("UPDATE policies SET text = 'novelty = 1' WHERE version = 2")
    assert (place.start(), place.book.current.version) == (5000, 3)
