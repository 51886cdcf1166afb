"""Two instrumentors on one call, and calls that only look like one."""

import pytest

from loopstop_processor.live import LiveSessions
from tests.detection import dialect_shapes as shapes
from tests.detection.dialect_shapes import LOOP, PAGES, both, run, summary, within, without
from tests.traces import DEFAULT, Agent, reports, steps

NO_CONTENT = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100}


def models(agent):
    return [span for span in agent.spans if span.name == "chat"]


@pytest.mark.parametrize("session", [None, "s1"])
@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("inner", [None, NO_CONTENT])
@pytest.mark.parametrize(("results", "verdict"), [(LOOP, "kill"), (PAGES, "ok")])
def test_twins_are_one_call_in_one_session(session, nested, inner, results, verdict):
    agent = run(results, shapes.genai, shapes.genai_tool, session=session)
    (made,) = both(agent.spans, [within(span, inner, nested) for span in models(agent)])
    assert (summary(made), made.runs) == ((verdict, 8, 8, 800), 1)


def test_the_inner_twin_gives_what_the_outer_one_lacks():
    agent = run(LOOP, shapes.genai)
    inner = [within(span) for span in agent.spans]
    outer = [without(span, "gen_ai.input", "gen_ai.output", "gen_ai.usage") for span in agent.spans]
    assert summary(*both(outer, inner)) == ("kill", 8, 7, 800)


def test_three_instrumentors_are_still_one_call():
    agent = run(PAGES, shapes.genai)
    middle = [within(span) for span in agent.spans]
    assert summary(*both(agent.spans, middle + [within(span) for span in middle])) == ("ok", 8, 7, 800)


def test_a_failed_attempt_within_a_call_does_not_take_its_usage():
    (outer,) = run(PAGES[:1], shapes.genai).spans
    failed, answered = within(outer, {"gen_ai.operation.name": "chat"}), within(outer)
    failed.end_time_unix_nano = answered.start_time_unix_nano = outer.start_time_unix_nano + 2000
    assert summary(*both([outer], [failed, answered])) == ("ok", 2, 0, 100)


@pytest.mark.parametrize("served_as", ["search", "web_search"])
def test_an_mcp_span_under_a_tool_span_is_the_same_call(served_as):
    agent = run(LOOP, shapes.genai, shapes.genai_tool)
    mcp = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": served_as,
        "mcp.method.name": "tools/call",
        "mcp.session.id": "connection-1",
    }
    client = [within(span, mcp) for span in agent.spans[1::2]]
    server = [within(span, mcp) for span in client]
    assert summary(*both(agent.spans, client + server)) == ("kill", 8, 8, 800)


def at_once(count, **options):
    """Identical healthy conversations, each a little behind the one before."""
    agents = [run(LOOP[:3], shapes.genai, shapes.genai_tool, **options) for _ in range(count)]
    for place, agent in enumerate(agents):
        shift = agents[0].spans[0].start_time_unix_nano - agent.spans[0].start_time_unix_nano + 100 * place
        for span in agent.spans:
            span.start_time_unix_nano += shift
            span.end_time_unix_nano += shift
    return agents


def test_strays_find_their_own_conversation_among_identical_ones():
    agents = at_once(4)
    strays = [within(span, nested=False) for agent in agents for span in models(agent)]
    made = both([span for agent in agents for span in agent.spans], strays)
    assert [summary(one) for one in made] == [("ok", 3, 3, 300)] * 4


def test_identical_conversations_in_traces_of_their_own_stay_apart_though_call_ids_repeat():
    made = reports([span for agent in at_once(4, same_ids=True) for span in agent.spans])
    assert [summary(one) for one in made] == [("ok", 3, 3, 300)] * 4


def test_a_strangers_call_at_the_same_time_is_no_twin():
    ours, theirs = at_once(2)
    strangers = [within(span, nested=False) for span in models(theirs)]
    assert [made.llm_calls for made in both(ours.spans, strangers)] == [3, 3]


def test_the_same_call_from_another_service_is_no_twin():
    agent = Agent(session=None)
    outer = agent.span("chat", NO_CONTENT, 1)
    live = LiveSessions(DEFAULT)
    (ours,), (theirs,) = steps([outer]), steps([within(outer, nested=False)], scope="client", service="other")
    assert live.add(ours, 0) != live.add(theirs, 0)


def heard_live(batches):
    live, findings = LiveSessions(DEFAULT), []
    for at, batch in enumerate(batches):
        for step in batch:
            live.add(step, 10 * at)
        findings += live.judge(10 * at + 5)
    return [(one.session, one.finding.after_llm_calls, one.finding.after_tool_calls) for one in findings]


@pytest.mark.parametrize("order", ["inner first", "outer first", "one at a time"])
def test_the_server_counts_twins_once_however_they_arrive(order):
    agent = run(LOOP, shapes.genai, shapes.genai_tool, session="s1")
    outer = steps(agent.spans, scope="framework")
    inner = steps([within(span, nested=False) for span in models(agent)], scope="client")
    batches = {
        "inner first": [inner + outer],
        "outer first": [outer + inner],
        "one at a time": [[step] for step in sorted(inner + outer, key=lambda step: step.end_ns)],
    }
    assert heard_live(batches[order])[0] == ("s1", 5, 5)


def test_a_stream_whose_span_comes_after_its_tool_was_judged_does_not_run_it_again():
    agent = run(LOOP, shapes.vercel, shapes.vercel_tool)
    for stream, tool in zip(agent.spans[::2], agent.spans[1::2], strict=True):
        stream.end_time_unix_nano = tool.end_time_unix_nano + 1000
    singly = [[step] for step in sorted(steps(agent.spans), key=lambda step: step.end_ns)]
    assert heard_live(singly)[0][1:] == (5, 6)


def test_crossed_strays_do_not_join_the_conversations_that_they_belong_to():
    agents = at_once(4, same_ids=True)
    strays = [within(span, nested=False) for agent in agents for span in models(agent)]
    made = both([span for agent in agents for span in agent.spans], strays)
    assert [one.verdict for one in made] == ["ok"] * 4


def test_a_quick_call_during_a_slow_one_that_looks_the_same_is_another_call():
    agent = Agent()
    slow = agent.span("chat", NO_CONTENT, 10)
    quick = agent.wait(-8).span("chat", NO_CONTENT, 1)
    assert summary(*both([slow, quick], [within(slow), within(quick)])) == ("ok", 2, 0, 200)


def test_twins_that_are_exported_one_by_one_are_still_merged():
    agent = run(LOOP, shapes.genai, session="s1")
    outer = steps(agent.spans, scope="framework")
    inner = steps([within(span, NO_CONTENT) for span in agent.spans], scope="client")
    live, findings = LiveSessions(DEFAULT), []
    for lap, pair in enumerate(zip(inner, outer, strict=True)):
        for step, delay in zip(pair, (0, 0.01), strict=True):
            live.add(step, 10 * lap + delay)
        while (due := live.next_due()) is not None:
            findings += live.judge(due)
    assert findings[0].finding.after_tool_calls == 5
