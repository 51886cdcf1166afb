import time

import pytest

from tests.history.archive import looping, working
from tests.processes import eventually
from tests.traces import Agent, put


def once_it_wastes(archive, service, tokens):
    return eventually(lambda: [one for one in archive.loops(service) if one.wasted_tokens == tokens])[0]


def test_one_fault_is_one_row_with_the_times_and_versions_of_its_spans(archive, session_id):
    archive.store(f"{session_id}-new", looping("new", 6).spans, session_id, "1.10")
    archive.store(f"{session_id}-old", looping("old", 11, days_ago=20).spans, session_id, "1.9")
    other = Agent("other").prompt("Go.")
    for _ in range(6):
        other.step("ping", {}, "pong", tokens=10)
    archive.store(f"{session_id}-other", other.spans, session_id)
    archive.store(f"{session_id}-well", working("well").spans, session_id)
    once_it_wastes(archive, session_id, 100)
    worst = once_it_wastes(archive, session_id, 1650)
    assert [one.title for one in archive.loops(session_id)] == [
        "agent repeats search_web",
        "agent repeats ping",
    ]
    assert (worst.sessions, worst.loops, worst.wasted_steps, worst.wasted_dollars) == (2, 2, 30, None)
    assert (worst.versions, worst.example_session) == (["1.9", "1.10"], f"{session_id}-old")
    days = [(time.time() - seen.timestamp()) / 86_400 for seen in (worst.first_seen, worst.last_seen)]
    assert days == pytest.approx([21, 1], abs=0.1)
    lately = archive.loops(session_id, 7 * 86_400)[0]
    assert (lately.sessions, lately.wasted_tokens, lately.versions) == (1, 550, ["1.10"])
    assert lately.first_seen == worst.first_seen
    assert archive.loops(session_id, 60) == []


def test_a_loop_counts_once_through_a_resend_late_spans_a_new_name_and_a_restart(archive, session_id):
    spans, trace = looping(session_id, 12).spans, f"{session_id}-trace"
    archive.store(trace, spans[:12], session_id)
    assert once_it_wastes(archive, session_id, 550).loops == 1
    archive.store(session_id, spans[:20], session_id, aliases=[trace])
    assert once_it_wastes(archive, session_id, 990).loops == 1
    archive.history.close()
    archive.store(session_id, spans, session_id)
    archive.start()
    group = once_it_wastes(archive, session_id, 1210)
    assert (group.sessions, group.loops, group.example_session) == (1, 1, session_id)


def test_absurd_usage_holds_up_no_other_session(archive, session_id):
    agent = Agent(session_id).prompt("Go.").loop(8, tokens=2**62)
    put(agent.spans[0], {"gen_ai.request.model": "gpt-4o"})
    archive.store(f"{session_id}-absurd", agent.spans, f"{session_id}-absurd")
    archive.store(session_id, looping(session_id).spans, session_id)
    assert once_it_wastes(archive, session_id, 770).sessions == 1
    assert len(archive.ids(q=session_id)) == 2
