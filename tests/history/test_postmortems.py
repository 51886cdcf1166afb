from loopstop_processor.history import postmortems
from loopstop_processor.store.extents import Extent
from tests import traces
from tests.history.archive import looping, working
from tests.processes import eventually


def test_a_post_mortem_is_made_once_and_again_when_the_session_or_the_policy_changes(
    archive, session_id, monkeypatch
):
    spans, history = looping(session_id, 4).spans, archive.history
    assert history.post_mortem(session_id) is history.outline(session_id) is None
    archive.store(session_id, spans[:4], aliases=[f"{session_id}-trace"])
    first = history.post_mortem(session_id)
    archive.store(session_id, spans[:4])
    assert history.post_mortem(f"{session_id}-trace") is first
    archive.store(session_id, spans[4:])
    assert (history.outline(session_id).total.steps, history.outline(session_id).report.verdict) == (8, "ok")
    monkeypatch.setattr(archive, "policy", traces.policy("budgets.run.steps = 2"))
    assert history.outline(session_id).report.verdict == "kill"


def test_a_long_session_is_served_as_it_was_kept_until_a_fresh_one_is_made(archive, session_id):
    spans = working(session_id, postmortems.LONG_SPANS // 2 + 1).spans
    archive.store(session_id, spans[:-2])
    query = "SELECT 1 FROM postmortems WHERE session_id = {id:String}"
    eventually(lambda: archive.reader.query(query, {"id": session_id}))
    kept = archive.history.post_mortem(session_id)
    archive.history.close()
    archive.store(session_id, spans[-2:])
    archive.start()
    # With its work at an end, it has only the store to answer from.
    archive.history.close()
    assert archive.history.post_mortem(session_id) == kept
    archive.start()
    eventually(lambda: len(archive.history.post_mortem(session_id).steps) == len(spans))


def test_of_a_session_that_is_too_long_the_end_is_replayed_and_a_note_says_so(
    archive, session_id, monkeypatch
):
    monkeypatch.setattr("loopstop_processor.store.steps.MOST_REPLAYED", Extent(spans=12, size=1 << 30))
    archive.store(session_id, working(session_id, 20).loop(6).spans)
    report = archive.history.post_mortem(session_id).report
    assert (report.spans, [finding.detector for finding in report.findings]) == (12, ["repeat"])
    assert "its last 12 spans" in report.notes[-1]
