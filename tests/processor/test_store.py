import random
from concurrent.futures import Future
from contextlib import closing
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopstop_detection.dialects import read_step
from loopstop_processor.errors import CannotStart, Unavailable
from loopstop_processor.history.tallies import tallies
from loopstop_processor.otlp.batch import from_protobuf
from loopstop_processor.store import chunks, embedded
from loopstop_processor.store.clients import Clients
from loopstop_processor.store.reader import Reader
from loopstop_processor.store.rows import Rows
from loopstop_processor.store.writer import Writer
from tests.traces import Agent, put, request


class Store:
    def __init__(self, database):
        self.database, self.clients = database, Clients(database)
        self.client = self.clients.for_reading()
        self.writer, self.reader = Writer(self.clients), Reader(self.clients)

    def close(self):
        self.writer.close()
        self.clients.close()

    def write(self, session, sent, aliases=()):
        rows, stored = Rows(), Future()
        for received in from_protobuf(sent.SerializeToString()).spans:
            rows.add_span(session, received, read_step(received.span))
        for alias in aliases:
            rows.add_alias(*alias)
        self.writer.write(rows, stored.set_result)
        return stored.result(60)

    def spans(self, name):
        stored = self.reader.spans(self.reader.names(name))
        spans = [span for group in stored.resource_spans for span in group.scope_spans[0].spans]
        return sorted(spans, key=lambda span: span.end_time_unix_nano)


@pytest.fixture(scope="module")
def store(new_database):
    with new_database() as database, closing(Store(database)) as opened:
        yield opened


@pytest.fixture
def _embedded_only(store):
    if not store.database.is_embedded:
        pytest.skip("a server has its own settings")


def long_run(steps):
    words, agent = random.Random(1), Agent(plain=True).prompt("Research it.")
    for page in range(steps):
        agent.step("fetch", {"page": page}, " ".join(f"{words.getrandbits(24):x}" for _ in range(150)))
    return agent.spans


def test_a_span_comes_back_whole_with_its_resource_and_scope(store, session_id):
    span = long_run(10)[-1]
    span.trace_state, span.flags, span.status.message = "a=b", 257, "it broke"
    put(span.events.add(name="retry", time_unix_nano=5), {"attempt": 2})
    span.links.add(trace_id=b"t" * 16, span_id=b"s" * 8)
    span.attributes.add(key="raw").value.bytes_value = b"\xff\x00"
    sent = request([span])
    sent.resource_spans[0].schema_url = "https://example.org/1"
    assert store.write(session_id, sent) is None
    assert store.reader.spans(store.reader.names(session_id)) == sent


def test_a_span_that_is_stored_twice_is_read_once(store, session_id):
    spans = long_run(3)
    store.write(session_id, request(spans))
    store.write(session_id, request(spans))
    assert store.spans(session_id) == spans


def test_resent_history_is_stored_once(store, session_id):
    spans = long_run(120)
    for start in range(0, 120, 20):
        store.write(session_id, request(spans[start : start + 20]))
    assert store.spans(session_id) == spans
    query = "SELECT sum(length(content)) FROM chunks WHERE session_id = {id:String}"
    ((stored,),) = store.client.query(query, {"id": session_id}).result_rows
    assert sum(span.ByteSize() for span in spans) > 50 * spans[-1].ByteSize()
    assert stored < 4 * spans[-1].ByteSize()


@given(st.binary(max_size=20_000))
def test_chunks_join_up_to_what_was_cut(body):
    assert b"".join(chunks.split(body)) == body


def lines(count):
    words = random.Random(2)
    return b"".join(words.randbytes(200).hex().encode() + b"\n" for _ in range(count))


@pytest.mark.parametrize(
    "body", [lines(1), lines(50), lines(5000), lines(3) * 2000, b"\n" * 100_000], ids=len
)
def test_lists_of_chunks_join_up_to_what_was_cut(body):
    assert chunks.join(*chunks.cut(body), {}) == body


def test_a_longer_history_adds_little_to_its_row_and_to_the_chunks():
    history = lines(20_000)
    _, before = chunks.cut(b"a span\n" + history[:-401])
    ids, after = chunks.cut(b"the next span\n" + history)
    assert len(after) > 10_000
    assert len(chunks.ids_in(ids)) < 300
    assert sum(len(after[name]) for name in after.keys() - before.keys()) < 10_000


def test_a_row_that_lists_every_chunk_is_read_too():
    pieces = list(chunks.split(lines(500)))
    contents = {chunks.chunk_id(piece): piece for piece in pieces}
    assert chunks.join(b"".join(map(chunks.chunk_id, pieces)), contents, {}) == lines(500)


def test_text_that_looks_like_a_list_of_chunks_stays_text():
    other = chunks.chunk_id(b"other")
    contents = {other: b"other", chunks.chunk_id(other): other}
    assert chunks.join(chunks.chunk_id(other), contents, {}) == other


def test_a_long_session_is_read_in_parts_that_make_up_the_whole(store, session_id):
    spans = long_run(120)
    store.write(session_id, request(spans + spans[:1]))
    store.write(session_id, request(spans[-1:]))
    parts = [part.SerializeToString() for part in store.reader.spans_in_parts(store.reader.names(session_id))]
    groups = type(request([])).FromString(b"".join(parts)).resource_spans
    read = [span for group in groups for span in group.scope_spans[0].spans]
    assert sorted(read, key=lambda span: span.end_time_unix_nano) == spans
    assert max(map(len, parts)) < 0.6 * sum(map(len, parts))


def test_a_span_whose_chunks_have_gone_is_left_out(store, session_id):
    spans = long_run(10)
    store.write(session_id, request(spans))
    store.client.command(f"DELETE FROM chunks WHERE session_id = '{session_id}'")
    assert store.spans(session_id) == [one for one in spans if one.ByteSize() <= chunks.LARGEST_WHOLE_SPAN]


def test_aliases_lead_to_rows_that_were_stored_under_earlier_names(store, session_id):
    first, second, third = long_run(3)
    store.write(f"{session_id}-a", request([first]))
    store.write(f"{session_id}-b", request([second]), [(f"{session_id}-a", f"{session_id}-b")])
    store.write(session_id, request([third]), [(f"{session_id}-b", session_id)])
    assert store.reader.names(f"{session_id}-a").id == session_id
    assert store.spans(session_id) == store.spans(f"{session_id}-a") == [first, second, third]
    assert [(one.session_id, one.spans) for one in tallies(store.reader, [f"{session_id}-a"])] == [
        (session_id, 3)
    ]


@pytest.mark.parametrize(
    "name", ["'; DROP TABLE spans; --", "a\\", "tab\tnul\0line\n", "{id:String} %s", "会话"]
)
def test_a_hostile_session_id_stays_text(store, name):
    spans = long_run(1)
    store.write(name, request(spans))
    assert store.spans(name) == spans


def test_a_failed_insert_is_reported_and_its_retry_is_stored_whole(store, session_id):
    spans = long_run(10)
    store.client.command("RENAME TABLE chunks TO elsewhere")
    failure = store.write(session_id, request(spans), [(f"{session_id}-trace", session_id)])
    store.client.command("RENAME TABLE elsewhere TO chunks")
    assert "could not be stored" in str(failure)
    assert store.write(session_id, request(spans)) is None
    assert store.spans(f"{session_id}-trace") == spans


def test_a_write_of_nothing_does_not_end_a_failure(store, session_id):
    store.client.command("RENAME TABLE spans TO elsewhere")
    outcomes = [store.write(session_id, request(spans)) is None for spans in (long_run(1), [])]
    store.client.command("RENAME TABLE elsewhere TO spans")
    assert (outcomes, store.writer.failing) == ([False, True], True)
    store.write(session_id, request(long_run(1)))
    assert not store.writer.failing


@pytest.mark.usefixtures("_embedded_only")
def test_a_query_that_needs_too_much_memory_fails_alone_and_says_so(store, session_id):
    with pytest.raises(Unavailable, match="memory limit exceeded"):
        store.reader.query(
            "SELECT length(groupArray(repeat('x', 1000 + number % 2))) FROM numbers(1000000)", {}
        )
    assert store.write(session_id, request(long_run(1))) is None
    assert len(store.spans(session_id)) == 1


@pytest.mark.usefixtures("_embedded_only")
def test_a_sort_that_is_larger_than_a_querys_memory_spills_to_the_disk(store):
    rows = embedded.QUERY_BYTES // 1000 * 5 // 4
    query = f"""
        SELECT count() FROM (
            SELECT rightPad(toString(number), 1000) AS text FROM numbers({rows}) ORDER BY text
        ) WHERE NOT ignore(text) SETTINGS max_block_size = 4096, query_plan_remove_redundant_sorting = 0
    """
    assert store.reader.query(query, {}) == [(rows,)]
    with pytest.raises(Unavailable, match="memory limit exceeded"):
        store.reader.query(f"{query}, max_bytes_before_external_sort = 0", {})


@pytest.mark.usefixtures("_embedded_only")
def test_the_engine_has_each_setting_that_it_is_given_and_no_cap_that_would_refuse_inserts(store):
    given = {
        one.tag: one.text for one in ElementTree.parse(embedded.OPTIONS["config-file"]).iter() if not len(one)
    }
    taken = dict(
        store.reader.query("SELECT name, value FROM merge(system, '^(server|merge_tree)_settings$')", {})
    )
    assert {name: taken.get(name) for name in given} == given
    assert taken["max_server_memory_usage"] == "0"


def test_a_store_from_a_newer_version_is_refused(store):
    store.client.command("INSERT INTO migrations (number) VALUES (999)")
    with pytest.raises(CannotStart, match="a newer Loopstop wrote it"):
        store.database.open()
    store.client.command("DELETE FROM migrations WHERE number = 999")
