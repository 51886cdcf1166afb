import time
from contextlib import closing

import pytest

from loopstop_processor.history.postmortems import LONG_SPANS
from loopstop_processor.upkeep import purge, retention
from loopstop_processor.upkeep.retention import EXPIRIES, Retention
from tests.history.archive import Archive, looping, working
from tests.processes import complaint, eventually, loopstop
from tests.upkeep import disk
from tests.upkeep.work import research

pytestmark = pytest.mark.store

TABLES = "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"


@pytest.fixture
def archive(new_database):
    with new_database() as database, closing(Archive(database)) as opened:
        yield opened


def keep(archive, days):
    with archive.clients.for_long_work() as client:
        retention.apply(client, Retention(days), lambda: time.sleep(0.01))


def merge(archive):
    """What the background merges do in their own time."""
    for table in EXPIRIES:
        archive.client.command(f"OPTIMIZE TABLE {table} FINAL")


def tables_with(archive, name):
    query = "SELECT 1 FROM {table:Identifier} WHERE session_id = {name:String}"
    return {table for table in EXPIRIES if archive.reader.query(query, {"table": table, "name": name})}


def whole_spans(archive, name):
    groups = archive.reader.spans(archive.reader.names(name)).resource_spans
    return sum(len(group.scope_spans[0].spans) for group in groups)


def test_old_data_leaves_every_table_by_itself_and_newer_data_stays(archive):
    for name, days_ago in (("old", 33), ("recent", 29)):
        spans = research(name, "text").spans + looping(name, LONG_SPANS // 2).spans
        archive.store(name, spans, aliases=[f"{name}-trace"], days_ago=days_ago)
        # So that no part has rows of both, which only a later round of merges might get to.
        eventually(lambda name=name: tables_with(archive, name) == EXPIRIES.keys())
    keep(archive, 30)
    eventually(lambda: not tables_with(archive, "old"))
    merge(archive)
    assert tables_with(archive, "recent") == EXPIRIES.keys()
    assert whole_spans(archive, "recent-trace") == 16 + LONG_SPANS


def test_retention_and_deletion_know_every_table(archive):
    tables = {name for (name,) in archive.reader.query(TABLES, {})} - {"migrations", "retention", "deleting"}
    assert tables == EXPIRIES.keys() == {*purge.RECEIVED, *purge.DERIVED}


def test_a_session_that_goes_on_keeps_the_chunks_and_aliases_from_its_expired_beginning(archive):
    spans = research("long", "text").spans
    archive.store("long", spans[:12], aliases=["trace"], days_ago=40)
    archive.store("trace", spans[:1], aliases=["earlier-trace"], days_ago=40)
    archive.store("ended", working("ended").spans, aliases=["ended-trace"], days_ago=40)
    archive.store("long", spans[12:], days_ago=29)
    archive.sessions()
    retention.renew_aliases(archive.client, archive.reader, 30 * 24)
    keep(archive, 30)
    merge(archive)
    assert [whole_spans(archive, name) for name in ("long", "trace", "earlier-trace")] == [4, 4, 4]
    assert tables_with(archive, "ended") == set()


@pytest.mark.parametrize("changes", [[30], [None], [None, 30]], ids=str)
def test_what_an_earlier_setting_would_have_deleted_stays_under_a_longer_one(archive, changes):
    keep(archive, 1)
    archive.client.command("SYSTEM STOP TTL MERGES")
    archive.store("old", research("old", "text").spans, days_ago=10)
    for days in changes:
        keep(archive, days)
        archive.client.command("SYSTEM START TTL MERGES")
    merge(archive)
    assert whole_spans(archive, "old") == 16


def test_the_setting_holds_until_it_is_changed_and_each_change_is_audited(own_server):
    def start(said, *options):
        server = own_server(*options)
        eventually(lambda: said in server.log.read_text())
        changes = [one["detail"] for one in server.get("/audit") if one["action"] == "retention"]
        server.stop()
        server.log.unlink()
        (expiring,) = disk.rows(server.data, f"{TABLES} AND engine_full LIKE '%TTL %'")
        return changes, len(expiring)

    assert start("") == ([], 0)
    first = ["data is kept for 7 days, and was kept forever"]
    assert start("Data is kept for 7 days.", "--retention", "7d") == (first, len(EXPIRIES))
    assert start("Data is kept for 7 days, as was set before") == (first, len(EXPIRIES))
    second = ["data is kept forever, and was kept for 7 days", *first]
    assert start("Data is kept forever.", "--retention", "forever") == (second, 0)


@pytest.mark.parametrize("text", ["", "0d", "30", "12h", "-1d", "1.5d", "3651d", "d", "never"])
def test_a_retention_that_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match="from 1d to 3650d, or forever"):
        Retention.parse(text)


def test_serve_refuses_such_a_retention_before_it_touches_the_folder(tmp_path):
    options = ("--port", 0, "--grpc-port", 0, "--data", tmp_path / "data", "--retention", "30")
    assert "--retention takes" in complaint(loopstop("serve", *options))
    assert not (tmp_path / "data").exists()
