import sqlite3
from contextlib import closing

import pytest

from loopstop_detection.matches import Match, Subject
from loopstop_processor.control_file import ControlFile
from loopstop_processor.errors import CannotStart
from loopstop_processor.order_book import OrderBook
from tests.traces import Agent, report


@pytest.fixture
def book(tmp_path):
    with closing(ControlFile(tmp_path / "orders")) as file:
        yield OrderBook(file)


def test_a_detectors_order_is_issued_once_and_reaches_its_run_alone(book):
    (finding,) = report(Agent().prompt("Go.").loop(5)).findings
    book.enforce("s1", finding)
    book.enforce("s1", finding)
    assert len(book.reaching(Subject("s1", finding.runs[0]))) == 1
    assert book.reaching(Subject("s1", "a later run")) == []
    assert book.reaching(Subject("s2", finding.runs[0])) == []


def test_orders_and_releases_are_audited(book, tmp_path):
    order = book.issue(Match(all=True), "a drill", "on-call", None)
    book.release(order.id, "lead")
    book.release(order.id, "someone later")
    with closing(sqlite3.connect(tmp_path / "orders")) as db:
        audit = db.execute("SELECT action, author, reason FROM audit").fetchall()
    assert audit == [("kill", "on-call", "a drill"), ("release", "lead", "")]


def test_a_file_from_a_newer_version_or_a_damaged_one_is_refused_untouched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "newer")) as db:
        db.execute("PRAGMA user_version = 999")
    (tmp_path / "damaged").write_bytes(b"not a database" * 100)
    for name, cause in (("newer", "newer Loopstop"), ("damaged", "not a database")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(CannotStart, match=cause):
            ControlFile(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
