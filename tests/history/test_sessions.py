import copy

import pytest

from loopstop_processor.errors import Unavailable
from loopstop_processor.history import SessionQuery
from tests import traces
from tests.history.archive import looping, working
from tests.processes import eventually


def test_history_is_empty_until_a_span_is_stored(archive, session_id):
    archive.client.command("TRUNCATE TABLE spans")
    assert archive.history.is_empty()
    archive.store(session_id, working(session_id).spans)
    assert not archive.history.is_empty()


def test_a_session_is_listed_as_soon_as_it_is_stored(archive, session_id):
    spans = looping(session_id).spans
    traces.put(spans[0], {"user.id": "ada"})
    archive.store(session_id, spans, "billing")
    (row,) = archive.sessions(q=session_id)
    assert (row.services, row.users, row.steps, row.tokens) == (["billing"], ["ada"], 16, 880)
    assert row.started_at.timestamp() == pytest.approx(spans[0].start_time_unix_nano / 1e9, abs=0.002)
    assert (row.live_verdict, row.finding) == ("kill", traces.reports(spans)[0].findings[0].message)


def test_a_session_is_one_row_and_a_span_counts_once_under_whatever_names(archive, session_id):
    spans, first, second = working(session_id, 3).spans, f"{session_id}-a", f"{session_id}-b"
    archive.store(first, spans[:2], "front", days_ago=1)
    archive.store(first, spans[:2], "front")
    assert [(one.session_id, one.steps) for one in archive.sessions(q=session_id)] == [(first, 2)]
    archive.store(second, spans[:4], aliases=[first])
    archive.store(session_id, spans[2:], aliases=[second])
    (row,) = archive.sessions(q=session_id)
    assert (row.session_id, row.steps, row.tokens) == (session_id, 6, 330)
    assert archive.ids(q=first, service="front") == [session_id]


def test_each_filter_narrows_the_list(archive, session_id):
    stuck, old = f"{session_id}-stuck", f"{session_id}-old"
    spans = working(old).spans
    traces.put(spans[0], {"user.id": "Zoë"})
    archive.store(old, spans, session_id, days_ago=3)
    archive.store(stuck, looping(stuck).spans, session_id)
    (group,) = eventually(lambda: archive.loops(session_id))
    for filters, expected in [
        ({}, [stuck, old]),
        ({"q": "-OLD"}, [old]),
        ({"q": "ZOË"}, [old]),
        ({"q": "search_w"}, [stuck]),
        ({"q": "agen"}, [stuck, old]),
        ({"q": "%"}, []),
        ({"user": "Zoë"}, [old]),
        ({"user": "Zo"}, []),
        ({"verdict": "ok"}, [old]),
        ({"verdict": "kill", "user": "Zoë"}, []),
        ({"detector": "repeat"}, [stuck]),
        ({"fingerprint": group.fingerprint}, [stuck]),
        ({"since_seconds": 86_400}, [stuck]),
        ({"since_seconds": 1e308}, [stuck, old]),
    ]:
        assert archive.ids(service=session_id, **filters) == expected, filters


def test_pages_hold_each_session_once_though_all_were_heard_at_one_moment(archive, session_id):
    archive.client.command(
        "INSERT INTO spans (session_id, service, received_at) "
        "SELECT concat({id:String}, toString(number)), {id:String}, now64(3) FROM numbers(6)",
        {"id": session_id},
    )
    names = [f"{session_id}{number}" for number in range(6)]
    archive.writer.on_stored(set(names))
    pages, cursor = [], ""
    while cursor is not None:
        page = archive.history.sessions(SessionQuery(service=session_id, limit=2, before=cursor))
        pages.append([one.session_id for one in page.sessions])
        cursor = page.next
    assert [len(page) for page in pages] == [2, 2, 2]
    assert sorted(name for page in pages for name in page) == names


@pytest.mark.parametrize("name", ["'; DROP TABLE sessions; --", "a\\", "tab\tnul\0line\n", "{q:String} %s"])
def test_a_hostile_name_stays_text(archive, name):
    archive.store(name, working(name).spans, name)
    assert archive.ids(q=name, service=name) == [name]
    assert archive.history.outline(name).report.session_id == name


def test_what_could_not_be_listed_is_listed_when_the_store_is_back(archive, session_id):
    archive.client.command("RENAME TABLE sessions TO elsewhere")
    archive.store(session_id, working(session_id).spans)
    with pytest.raises(Unavailable):
        archive.sessions()
    archive.client.command("RENAME TABLE elsewhere TO sessions")
    assert archive.ids(q=session_id) == [session_id]


def test_the_migration_fills_the_tables_from_what_was_stored_before(archive, session_id):
    spans, plain, joined = looping(session_id).spans, f"{session_id}-plain", f"{session_id}-joined"
    archive.store(plain, spans, session_id, days_ago=9)
    archive.store(plain, spans, session_id, days_ago=8)
    spans = working(joined).spans
    archive.store(f"{joined}-trace", spans[:3], session_id, days_ago=7)
    archive.store(joined, spans[2:], session_id, aliases=[f"{joined}-trace"], days_ago=6)
    archive.store(session_id, working(session_id).spans, session_id)
    listed, loops = archive.sessions(service=session_id), eventually(lambda: archive.loops(session_id))
    archive.history.close()
    for table in ("loops", "sessions", "examinations", "postmortems"):
        archive.client.command(f"DROP TABLE {table}")
    archive.client.command("DELETE FROM migrations WHERE number > 1")
    for client in archive.database.open():
        client.close()
    archive.start()
    assert [one.steps for one in listed] == [4, 4, 16]
    assert archive.sessions(service=session_id) == listed
    assert eventually(lambda: archive.loops(session_id)) == loops


def test_a_call_that_two_instrumentors_report_counts_once_and_equal_calls_count_each(archive, session_id):
    spans = looping(session_id, 3).spans
    twins = copy.deepcopy(spans[::2])
    for twin in twins:
        twin.name, twin.parent_span_id, twin.span_id = "ChatCompletion", twin.span_id, twin.span_id[::-1]
        twin.end_time_unix_nano -= 1000
    archive.store(session_id, spans + twins)
    (row,) = archive.sessions(q=session_id)
    total = archive.history.outline(session_id).total
    assert (row.steps, row.tokens) == (total.steps, total.tokens) == (6, 330)


@pytest.mark.parametrize("sign", ["%", "_", "\\", ".*", "'", "\n", "\0"])
def test_a_sign_in_a_search_stands_for_itself(archive, session_id, sign):
    for name in (f"{session_id}a{sign}z", f"{session_id}abz"):
        archive.store(name, working(name).spans)
    assert archive.ids(q=f"{session_id}A{sign}Z") == [f"{session_id}a{sign}z"]
