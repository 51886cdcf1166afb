"""Sessions that come back, with a real store and a clock that the test moves."""

import secrets
import time
from concurrent.futures import Future
from contextlib import closing

import pytest

from loopstop_detection.dialects import read_step
from loopstop_detection.ordering import GAP_WAIT
from loopstop_processor import live as live_module
from loopstop_processor.errors import Unavailable
from loopstop_processor.live import IDLE_SECONDS, LiveSessions
from loopstop_processor.otlp.batch import from_protobuf
from loopstop_processor.recall import Recall, homecoming, reading
from loopstop_processor.recall.known import KnownNames
from loopstop_processor.store.clients import Clients
from loopstop_processor.store.extents import Extent
from loopstop_processor.store.reader import Reader
from loopstop_processor.store.rows import Rows
from loopstop_processor.store.writer import Writer
from tests.processes import eventually
from tests.traces import DEFAULT, Agent, policy, protobuf, stamped

BUDGET = policy("budgets.session.tokens = 1000")


class FickleReader(Reader):
    is_away, queries = False, 0

    def query(self, *arguments):
        self.queries += 1
        if self.is_away:
            raise Unavailable("the store is away")
        return super().query(*arguments)


class Worker:
    """Does with live sessions what the pipeline does."""

    def __init__(self, clients, writer):
        self.reader, self.writer = FickleReader(clients, recalling=True), writer
        self.policy, self.now, self.found, self.calls, self.recall = DEFAULT, 0.0, [], 0, None

    def restart(self):
        if self.recall:
            self.recall.close()
        self.recall = Recall(self.reader)
        eventually(lambda: self.reader.is_away or "a new name" not in self.recall.aliases)
        self.live = LiveSessions(self.policy, recall=self.recall)
        self.live.on_call = lambda *_: setattr(self, "calls", self.calls + 1)
        return self

    def idle(self):
        self.wait(IDLE_SECONDS + 1)
        assert len(self.live) == 0
        return self

    def send(self, spans, token=""):
        rows = Rows()
        for received in from_protobuf(protobuf(spans)).spans:
            step = read_step(received.span)
            step.token = token
            rows.add_span(self.live.add(step, self.now, rows.received_ms), received, step)
        for alias in self.live.take_aliases():
            rows.add_alias(*alias)
        stored = []
        self.wait(0).live.then_store(lambda: stored.append(self.store(rows)))
        eventually(lambda: self.wait(0) and stored)
        return self

    def store(self, rows):
        stored = Future()
        self.writer.write(rows, stored.set_result)
        assert stored.result(60) is None
        time.sleep(0.002)

    def wait(self, seconds):
        self.now += seconds
        rows = Rows()
        for found in self.live.judge(self.now):
            self.found.append((found.session, found.finding.detector, found.finding.after_tool_calls))
            rows.add_finding(found.session, found.finding)
        if rows.findings:
            self.store(rows)
        return self

    def settle(self, answers=0):
        """Until so many pasts have been sought since the start, and all steps are judged."""
        eventually(lambda: self.wait(0).live.counts.total() - self.live.counts["crowded_out"] >= answers)
        return self.wait(GAP_WAIT).wait(GAP_WAIT)


@pytest.fixture(scope="module")
def store(new_database):
    with (
        new_database() as database,
        closing(Clients(database)) as clients,
        closing(Writer(clients)) as writer,
    ):
        yield clients, writer


@pytest.fixture
def worker(store):
    made = Worker(*store).restart()
    yield made
    made.recall.close()


@pytest.fixture(params=[stamped, lambda spans, **_: spans], ids=["stamped", "unstamped"])
def sent(request, session_id):
    return lambda agent: request.param(agent.spans, run=session_id)


@pytest.fixture(params=[Worker.restart, Worker.idle])
def forget(request):
    return request.param


def test_a_loop_that_was_half_seen_is_caught_at_the_same_step(worker, session_id, sent, forget):
    spans = sent(Agent(session_id).prompt("Go.").loop(5))
    forget(worker.send(spans[:6]).settle()).send(spans[6:]).settle(1)
    assert (worker.found, worker.calls) == ([(session_id, "repeat", 5)], 10)


def test_a_budget_carries_on(worker, session_id, sent, forget):
    agent, worker.policy = Agent(session_id).prompt("Go."), BUDGET
    for page in range(4):
        agent.step("read", {"page": page}, f"Chapter {page}.", tokens=290)
    spans = sent(agent)
    forget(worker.restart().send(spans[:6]).settle())
    assert worker.found == []
    worker.send(spans[6:7]).settle(1)
    assert [detector for _, detector, _ in worker.found] == ["budget_tokens"]
    assert worker.live.used(session_id) == (7, 1200)


def test_what_is_sent_again_is_a_copy_and_finds_nothing_again(worker, session_id, sent):
    spans = sent(Agent(session_id).prompt("Go.").loop(5))
    worker.send(spans).settle().restart().send(spans[:8]).settle(1).send(spans).settle()
    assert (worker.found, worker.calls) == ([(session_id, "repeat", 5)], 10)
    assert worker.live.used(session_id)[0] == 10


def test_steps_that_were_stored_but_never_judged_are_judged_when_the_session_is_back(worker, session_id):
    spans = Agent(session_id).prompt("Go.").loop(6).spans
    assert worker.send(spans[:10]).found == []
    assert worker.restart().send(spans[10:11]).settle(1).found == [(session_id, "repeat", 5)]


def test_edits_that_were_on_their_way_at_a_restart_still_count(worker, session_id, sent):
    spans = sent(Agent(session_id).prompt("Fix it.").edit_and_test(8))
    edits, tests = ([span for i, span in enumerate(spans) if (i % 4 < 2) is first] for first in (True, False))
    worker.send(tests).restart().send(edits).settle(1)
    assert (worker.found, worker.live.used(session_id)[0]) == ([], 32)


def test_nothing_is_killed_across_steps_that_were_lost_while_the_server_was_away(worker, session_id, sent):
    agent = Agent(session_id).prompt("Go.").loop(3)
    spans = sent(agent.step("edit", {"text": "a fix"}, "ok", seconds=20).loop(3))
    assert worker.send(spans[:6]).settle().restart().send(spans[8:]).settle(1).found == []
    assert worker.live.used(session_id)[0] == 12


def test_a_span_that_names_only_its_trace_finds_its_session(worker, session_id):
    agent = Agent(session_id).prompt("Go.").loop(3)
    worker.send(agent.spans).settle().restart()
    agent.session = None
    assert worker.send(agent.loop(2).spans[6:]).settle(1).found == [(session_id, "repeat", 5)]
    assert worker.live.locate(agent.trace_id.hex())[0] == session_id


def test_a_trace_that_is_named_after_an_absence_keeps_what_it_had_counted(worker, session_id, forget):
    agent = Agent(session=None).prompt("Go.").loop(3)
    forget(worker.send(agent.spans).settle())
    agent.session = session_id
    assert worker.send(agent.loop(2).spans[6:]).settle(1).found == [(session_id, "repeat", 5)]


def test_a_new_trace_that_is_named_midway_joins_the_past_of_that_name(worker, session_id, forget):
    agent = Agent(session_id).prompt("Go.").loop(3)
    forget(worker.send(agent.spans).settle())
    agent.new_trace().session = None
    agent.loop(1).session = session_id
    assert worker.send(agent.loop(1).spans[6:]).settle(1).live.used(session_id)[0] == 10


def test_another_session_in_a_known_trace_does_not_inherit_its_past(worker, session_id):
    agent = Agent(session_id).prompt("Go.").loop(4)
    worker.send(agent.spans).settle().restart()
    agent.session = None
    agent.loop(1).session = f"{session_id}-other"
    assert worker.send(agent.loop(1).spans[8:]).settle(1).found == []
    assert worker.live.used(agent.session)[0] == 4


def test_a_conversation_with_no_id_goes_on_as_one_session(worker, session_id, forget):
    spans = Agent(session=None, plain=True).prompt(f"Look for {session_id}. " * 300).loop(6).spans
    forget(worker.send(spans[:3]).settle()).send(spans[3:]).settle(1)
    assert worker.found == [(spans[0].trace_id.hex(), "repeat", 5)]


def test_one_tokens_past_is_not_held_against_another(worker, session_id, forget):
    spans = Agent(session_id).prompt("Go.").loop(5).spans
    forget(worker.send(spans[:8], token="leaked").settle()).send(spans[8:], token="fleet").settle(1)
    assert (worker.found, worker.live.used(session_id)[0]) == ([], 2)


def test_new_sessions_cost_no_query_and_do_not_wait(worker):
    loops = [stamped(Agent(secrets.token_hex(8)).prompt("Go.").loop(5).spans) for _ in range(50)]
    eventually(lambda: worker.recall.answers_within(0))
    before = worker.reader.queries
    assert len(worker.send([span for spans in loops for span in spans]).found) == 50
    assert worker.reader.queries == before


def test_many_sessions_come_back_with_a_few_queries(worker):
    every = [Agent(secrets.token_hex(8)).prompt("Go.").loop(5).spans for _ in range(200)]
    worker.send([span for spans in every for span in spans[:6]]).settle().idle()
    before = worker.reader.queries
    assert len(worker.send([span for spans in every for span in spans[6:]]).settle(200).found) == 200
    assert worker.reader.queries - before < 50


def test_detection_goes_on_while_the_store_is_away_and_takes_up_the_past_when_it_is_back(worker, session_id):
    spans = stamped(Agent(session_id).prompt("Go.").edit_and_test(2).loop(5, tokens=100).spans)
    worker.send(spans[:8]).settle().reader.is_away = True
    worker.restart().send(spans[8:]).wait(GAP_WAIT)
    assert (worker.found, worker.live.used(session_id)[0]) == ([(session_id, "repeat", 5)], 10)
    worker.reader.is_away = False
    worker.settle(1)
    assert (worker.live.used(session_id)[0], worker.calls, len(worker.found)) == (18, 18, 1)


def test_a_run_that_was_stopped_while_the_store_was_away_keeps_its_name(worker, session_id):
    spans = Agent(session_id).prompt("Go.").edit_and_test(2).loop(5).spans
    worker.send(spans[:8]).settle().reader.is_away = True
    stopped = worker.restart().send(spans[8:]).wait(2).live.locate(session_id)
    worker.reader.is_away = False
    assert worker.settle(1).found == [(session_id, "repeat", 5)]
    assert worker.live.locate(session_id) == stopped


def test_a_past_that_does_not_come_is_given_up_on(worker, session_id, monkeypatch):
    monkeypatch.setattr(homecoming, "MOST_KEPT_STEPS", 10)
    worker.reader.is_away = True
    worker.restart().send(Agent(session_id).prompt("Go.").edit_and_test(2).spans).wait(10)
    assert worker.live.counts["given_up"] == 0
    assert worker.send(Agent("other").prompt("Go.").edit_and_test(1).spans).live.counts["given_up"] == 1
    assert worker.wait(homecoming.PATIENCE_SECONDS).live.counts["given_up"] == 2
    assert worker.live.next_due() is None


@pytest.mark.parametrize("limit", [Extent(6, 1 << 30), Extent(1000, 40_000)])
def test_only_the_end_of_a_long_past_is_replayed(worker, session_id, sent, monkeypatch, limit):
    monkeypatch.setattr(reading, "MOST_RECALLED", limit)
    agent = Agent(session_id).prompt("Go.").edit_and_test(10)
    for _ in range(5):
        agent.step("search_web", {"query": "acme"}, "No results. " * 1000)
    spans = sent(agent)
    worker.send(spans[:-4]).settle().restart().send(spans[-4:]).settle(1)
    assert [detector for _, detector, _ in worker.found] == ["repeat"]
    assert 10 <= worker.live.used(session_id)[0] < 20 < len(spans)


def test_a_session_that_was_crowded_out_comes_back(worker, session_id, monkeypatch):
    monkeypatch.setattr(live_module, "MAX_SESSIONS", 2)
    spans = Agent(session_id).prompt("Go.").loop(5).spans
    worker.send(spans[:6]).settle()
    for other in "ab":
        worker.send(Agent(session_id + other).prompt("Go.").loop(1).spans)
    assert (len(worker.live), worker.live.used(session_id)) == (2, (0, 0))
    assert worker.send(spans[6:]).settle(1).found == [(session_id, "repeat", 5)]
    assert worker.live.counts["crowded_out"] == 2


def test_the_filter_knows_every_stored_name_and_few_others(worker):
    names = [f"{text}-{secrets.token_hex(4)}" for text in ("é", "会话", "a'b\\", "\n", "x" * 500) * 20]
    worker.send([Agent(name).span("work", {}) for name in names])
    known = KnownNames("spans", "session_id")
    assert "anything, until it is loaded" in known
    known.load(worker.reader)
    assert all(name in known for name in names)
    assert not any(f"{name}!" in known for name in names)
