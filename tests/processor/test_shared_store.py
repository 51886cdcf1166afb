"""What differs when the store is a server that several nodes share, and may have replicas."""

import re
import time
from contextlib import closing

import pytest

from loopstop_processor.store import schema
from loopstop_processor.store.rows import now_ms
from loopstop_processor.upkeep import purge
from loopstop_processor.upkeep.deletion_book import Due
from tests.history.archive import Archive, looping, working
from tests.processes import eventually


@pytest.fixture
def archive(new_database):
    with new_database() as database, closing(Archive(database)) as opened:
        yield opened


def test_many_long_names_are_read_although_a_server_limits_a_parameter(archive):
    names = [f"{number}" + "会'\\" * 80 for number in range(1000)]
    for name in names[::999]:
        archive.store(name, working("any").spans)
    assert {span.name for span in archive.reader.stored_spans(names)} == set(names[::999])


def test_a_node_that_runs_every_migration_late_changes_nothing(archive, monkeypatch):
    def state():
        tables = (
            "SELECT create_table_query FROM system.tables WHERE database = currentDatabase() ORDER BY name"
        )
        return archive.reader.query(tables, {}), archive.sessions(), schema.version_of(archive.client)

    archive.store("trace", working("any").spans)
    archive.store("stuck", looping("stuck").spans, aliases=["trace"])
    before = state()
    with monkeypatch.context() as patch, archive.database.connect() as client:
        patch.setattr(schema, "version_of", lambda _: 0)
        schema.migrate(client)
    assert state() == before


def test_every_table_of_a_replicated_database_gets_an_engine_that_copies_its_rows(new_database, monkeypatch):
    # No Replicated database can be made without a server, so the statements are noted and run as they were.
    monkeypatch.setattr(schema, "is_replicated", lambda _: True)
    sent, for_replicas = [], schema.for_replicas
    monkeypatch.setattr(schema, "for_replicas", lambda text: sent.append(for_replicas(text)) or text)
    with new_database() as database, database.create() as client:
        schema.migrate(client)
        tables = (
            "SELECT name, engine FROM system.tables WHERE database = currentDatabase() AND engine != 'View'"
        )
        wanted = {name: f"Replicated{engine}" for name, engine in client.query(tables).result_rows}
    made = re.findall(r"(?s)CREATE TABLE IF NOT EXISTS (\w+).*?ENGINE = (\w+)", "\n".join(sent))
    assert dict(made) == wanted


@pytest.mark.parametrize("is_replicated", [False, True])
def test_a_deletion_takes_the_same_rows_with_replicas_as_without(archive, is_replicated, monkeypatch):
    monkeypatch.setattr(schema, "is_replicated", lambda _: is_replicated)
    monkeypatch.setattr(purge, "_HASHES_AT_ONCE", 2)
    # A server keeps replaced parts for eight minutes.
    monkeypatch.setattr(purge, "wait_for_removal", lambda *_: None)
    for name in ("会话", "second", "kept"):
        archive.store(name, looping(name).spans, aliases=[f"{name}-trace"])
    assert len(archive.ids()) == 3
    names = ["会话", "会话-trace", "second", "second-trace"]
    with archive.clients.for_long_work() as client:
        due = Due("d", names, now_ms())
        purge.purge(client, due, lambda: archive.history.forget(set(names)), lambda: time.sleep(0.01))
    for table in ("spans", "findings", "aliases", "sessions"):
        assert archive.reader.query(f"SELECT DISTINCT session_id FROM {table}", {}) == [("kept",)]


def test_what_a_dead_node_stored_is_listed_and_examined_by_the_one_that_takes_over(archive):
    assert archive.ids() == []
    archive.writer.on_stored = lambda _: None
    archive.store("stuck", looping("stuck").spans)
    assert archive.ids() == []
    archive.history.take_over()
    assert archive.ids() == ["stuck"]
    eventually(lambda: archive.loops("test"))
