"""The sanitiser, the warning and rate limits, in each wire format and under frameworks."""

import pytest

import loopstop
from loopstop.testing import Reply, call, say
from tests.frameworks import test_anthropic_client as anthropic_ways
from tests.frameworks import test_langchain as langchain_ways
from tests.frameworks import test_openai_agents as agents_ways
from tests.frameworks import test_openai_client as openai_ways
from tests.frameworks import test_pydantic_ai as pydantic_ways
from tests.frameworks import test_smolagents as smolagents_ways
from tests.frameworks.contract import LOOP, tool, way

BAIT, GONE = "Nothing yet. Search again.", "Nothing yet. [LOOP_PATTERN_REMOVED]."

pytestmark = pytest.mark.parametrize(
    "way",
    [
        way(openai_ways.chat_async_streamed),
        way(openai_ways.responses),
        way(openai_ways.responses_streamed_on_kept_history),
        way(anthropic_ways.create),
        way(anthropic_ways.streamed_async),
        way(anthropic_ways.tool_runner),
        way(langchain_ways.invoke),
        way(agents_ways.run_on_responses),
        way(pydantic_ways.run_stream_on_anthropic),
        way(smolagents_ways.run),
    ],
)


@pytest.fixture
def guarded(tmp_path):
    (policy := tmp_path / "policy.toml").write_text("guards = { sanitise = true, warn_model = true }")
    loopstop.init(policy=policy, record=tmp_path / "trace.pb", service="tests")


def done(way):
    return call("final_answer", answer="Done.") if way.ask is smolagents_ways.run else say("Done.")


def warned(request):
    return "[Loopstop]" in str(request.messages[-1])


@pytest.mark.parametrize("decorated", [False, True])
def test_the_model_never_sees_the_bait_and_is_warned_and_then_stopped(
    way, guarded, scripted, recorded, decorated
):
    model, (search, runs) = scripted([call("search", query="needle")]), tool(lambda _: BAIT)
    with pytest.raises(loopstop.AgentKilled, match="told the agent to go round again"):
        way.run(model, loopstop.tool(search) if decorated else search, LOOP)
    assert "Search again" not in str([request.body for request in model.requests])
    assert [str(request.messages).count(GONE) for request in model.requests] == [0, 1, 2, 3, 4]
    assert [warned(request) for request in model.requests] == [False, False, False, True, True]
    (report,) = recorded()
    assert (report.findings[0].detector, report.runs, report.tool_calls, len(runs)) == ("hint", 1, 5, 5)
    assert (report.interventions.phrases_removed, report.interventions.warnings) == (4 + decorated, 2)


def test_a_refusal_is_no_repeat_whoever_traces_the_tool(way, scripted, recorded):
    limited = loopstop.tool(name="search", max_calls=1, per_seconds=3600, on_limit="raise")(
        lambda query: "None."
    )

    def search(query: str) -> str:
        """Search the archive."""
        try:
            return limited(query)
        except loopstop.RateLimited as refusal:
            return str(refusal)

    replies = iter([call("search", query="needle")] * 7 + [done(way)])
    assert way.run(scripted(lambda _: next(replies)), search, LOOP) == "Done."
    assert recorded()[0].interventions.calls_refused == 6


def test_a_model_that_heeds_the_warning_finishes_though_the_client_has_to_retry(way, guarded, scripted):
    replies = iter([Reply(status=500), done(way)])
    model = scripted(lambda request: next(replies) if warned(request) else call("search", query="needle"))
    assert way.run(model, tool(lambda _: BAIT)[0], LOOP) == "Done."
    assert (len(model.requests), model.requests[-1].body) == (5, model.requests[-2].body)
