import sqlite3
import time
from contextlib import closing

import pytest

from loopstop_detection.matches import Match, Subject
from loopstop_detection.presence import Acknowledgement
from loopstop_processor import order_book, reach
from loopstop_processor.control_file import ControlFile
from loopstop_processor.errors import CannotStart, Unavailable
from loopstop_processor.order_book import OrderBook
from loopstop_processor.roster import Roster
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


def test_endless_refusals_of_new_work_are_not_kept_but_a_late_confirmation_is(book, monkeypatch):
    monkeypatch.setattr(order_book, "MOST_REFUSALS", 3)
    order, other = (book.issue(Match(all=True), "a drill", "on-call", None).id for _ in range(2))

    def tell(*words, order=order):
        book.acknowledge([Acknowledgement(order=order, state=a, process="p", session=b) for a, b in words])

    def stopped(order):
        return [one.session for one in book.records([order])[0].acknowledgements if one.state == "stopped"]

    tell(("received", "slow"))
    for number in range(6):
        tell(("stopped", f"new {number}"))
    tell(("stopped", "slow"), ("received", "late"), ("stopped", "late"), ("stopped", "newer"))
    tell(("stopped", "newer"), order=other)
    assert (stopped(order), stopped(other)) == (["new 0", "new 1", "new 2", "slow", "late"], ["newer"])


def test_a_book_that_is_opened_again_has_the_orders_that_stand(book):
    lasting = [book.issue(Match(all=True), "a drill", "on-call", seconds) for seconds in (None, 3600)]
    book.issue(Match(all=True), "over", "on-call", -3600)
    assert OrderBook(book.file).standing() == lasting


def test_silence_confirms_nothing_while_the_order_or_the_server_is_new(book, monkeypatch):
    order = book.issue(Match(session="s"), "a drill", "on-call", None)

    def is_settled(order_age, server_age):
        now = order.created_at.timestamp() + order_age
        monkeypatch.setattr(time, "time", lambda: now - server_age)
        roster = Roster()
        monkeypatch.setattr(time, "time", lambda: now)
        return reach.follow(book.records([order.id])[0], roster, lambda name: (name, "")).settled

    assert [is_settled(0.2, 60), is_settled(2, 3), is_settled(2, 60)] == [False, False, True]


def test_a_file_that_is_damaged_while_in_use_is_unavailable(book, tmp_path):
    with book.file.held() as db:
        db.execute("PRAGMA journal_mode = DELETE")
    (tmp_path / "orders").write_bytes(b"not a database" * 100)
    with pytest.raises(Unavailable, match=r"not a database|malformed"):
        book.issue(Match(all=True), "a drill", "on-call", None)
    assert book.standing() == []


def test_a_file_from_a_newer_version_or_a_damaged_one_is_refused_untouched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "newer")) as db:
        db.execute("PRAGMA user_version = 999")
    (tmp_path / "damaged").write_bytes(b"not a database" * 100)
    for name, cause in (("newer", "newer Loopstop"), ("damaged", "not a database")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(CannotStart, match=cause):
            ControlFile(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
