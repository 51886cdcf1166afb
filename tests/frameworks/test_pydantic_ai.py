import asyncio
import gc
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import anthropic
import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    AgentRunResultEvent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    InstrumentationSettings,
    ModelResponse,
    ModelRetry,
    RequestUsage,
    RunContext,
    RunUsage,
    TextPart,
    ToolCallPart,
    ToolReturn,
    UsageLimits,
)
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

import loopstop
from loopstop.testing import Call, Reply, call, say
from tests.frameworks.contract import FOR_EVER, HEALTHY, LOOP, Contract, killed_by, speaker, tool, way
from tests.frameworks.programs import assert_example_is_stopped, run_program

UNLIMITED = {"usage_limits": UsageLimits(request_limit=None)}
# Each run has a loop of its own, which a connection must not outlive.
CLIENT = {"api_key": "scripted", "default_headers": {"Connection": "close"}}


def on_openai(model, kind=OpenAIChatModel):
    api = openai.AsyncOpenAI(base_url=model.url, max_retries=0, **CLIENT)
    return kind("m", provider=OpenAIProvider(openai_client=api))


def on_anthropic(model):
    api = anthropic.AsyncAnthropic(base_url=model.anthropic_url, **CLIENT)
    return AnthropicModel("m", provider=AnthropicProvider(anthropic_client=api))


def agent_on(model, *tools, name="finder", **options):
    return Agent(model, name=name, instructions=name, tools=tools, retries=100, **options)


async def whole(agent, prompt, **options):
    return (await agent.run(prompt, **UNLIMITED, **options)).output


async def streamed(agent, prompt, **options):
    async with agent.run_stream(prompt, **UNLIMITED, **options) as result:
        return await result.get_output()


def run_sync(model, search, prompt):
    with asyncio.Runner():
        return agent_on(on_openai(model), search).run_sync(prompt, **UNLIMITED).output


async def run_stream_on_anthropic(model, search, prompt):
    return await streamed(agent_on(on_anthropic(model), search), prompt)


async def run_stream_events_on_responses(model, search, prompt):
    agent = agent_on(on_openai(model, OpenAIResponsesModel), search)
    async with agent.run_stream_events(prompt, **UNLIMITED) as events:
        (last,) = [event async for event in events if isinstance(event, AgentRunResultEvent)]
    return last.result.output


async def iterated(model, search, prompt):
    async with agent_on(on_openai(model), search).iter(prompt, **UNLIMITED) as steps:
        async for _ in steps:
            pass
    return steps.result.output


@pytest.mark.parametrize(
    "way",
    [
        way(run_sync, streams=True),
        way(run_stream_on_anthropic),
        way(run_stream_events_on_responses),
        way(iterated),
    ],
)
class TestPydanticAI(Contract):
    @pytest.fixture(autouse=True)
    def _blocking_sub_agents_get_a_bare_thread(self, way, monkeypatch):
        """Pydantic AI refuses `run_sync` in a tool's context, so Loopstop alone carries the session over."""

        def apart(work):
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(work).result()

        if not way.is_async:
            monkeypatch.setattr("tests.frameworks.contract.apart", apart)


@pytest.fixture(params=[whole, streamed])
def run(request):
    return lambda *args, **options: asyncio.run(request.param(*args, **options))


def own_model(query_for):
    """Goes through no client. It searches for what `query_for` makes of the step, and answers at None."""
    steps = count()

    def reply(*_):
        query = query_for(next(steps))
        part = TextPart("Done.") if query is None else ToolCallPart("search", {"query": query})
        return ModelResponse([part], usage=RequestUsage(input_tokens=10, output_tokens=3))

    async def stream(*_):
        query = query_for(next(steps))
        yield "Done." if query is None else {0: DeltaToolCall("search", json.dumps({"query": query}))}

    return FunctionModel(reply, stream_function=stream), steps


def test_a_loop_on_a_model_of_ones_own_is_stopped(run, recorded):
    (model, steps), (search, runs) = own_model(lambda step: "needle" if step < 40 else None), tool()
    assert killed_by(run, agent_on(model, search), LOOP).finding.detector == "repeat"
    assert (next(steps), len(runs)) == (5, 5)
    assert [(one.llm_calls, one.tool_calls) for one in recorded()] == [(5, 5)]


def test_a_model_of_ones_own_is_counted_once_with_its_tokens(run, recorded):
    model, usage = own_model(lambda step: str(step) if step < 11 else None)[0], RunUsage()
    assert run(agent_on(FallbackModel(model), tool()[0]), HEALTHY, usage=usage) == "Done."
    (report,) = recorded()
    assert (report.verdict, report.llm_calls, report.tool_calls) == ("ok", 12, 11)
    assert (report.input_tokens, report.output_tokens) == (usage.input_tokens, usage.output_tokens)


@pytest.fixture
def endless(server, session_id):
    """An agent whose answer has begun, and will never end, when an order comes."""

    async def stream(*_):
        yield "Once"
        yield " upon"
        await asyncio.to_thread(server.kill, session=session_id)
        await asyncio.sleep(FOR_EVER)

    loopstop.init(url=server.url)
    return agent_on(FunctionModel(stream_function=stream))


def test_the_reader_of_a_stream_that_is_cut_off_gets_agent_killed_inside_its_block(endless, session_id):
    async def read():
        async with endless.run_stream(LOOP, conversation_id=session_id) as result:
            try:
                async for _ in result.stream_text():
                    pass
            except loopstop.AgentKilled as killed:
                seen.append(killed.session_id)
                raise

    seen = []
    assert [killed_by(asyncio.run, read()).session_id] == seen == [session_id]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_blocking_stream_that_is_never_closed_is_cut_off_quietly(endless, session_id, caplog):
    with asyncio.Runner():
        result = endless.run_stream_sync(LOOP, conversation_id=session_id)
        assert killed_by(result.get_output).session_id == session_id
        del result
        gc.collect()
    assert [record.name for record in caplog.records] == ["loopstop"]


def test_a_loop_under_a_blocking_stream_is_stopped(scripted):
    model = scripted([call("search", query="needle")])
    with asyncio.Runner():
        killed = killed_by(agent_on(on_openai(model), tool()[0]).run_stream_sync, LOOP)
    assert (killed.finding.detector, len(model.requests)) == ("repeat", 5)


def test_a_fallback_cannot_take_over_from_a_kill(run, scripted, server, session_id):
    def slow(_):
        server.kill(session=session_id)
        return Reply(text="Too late.", seconds=FOR_EVER)

    loopstop.init(url=server.url)
    first, second = scripted(slow), scripted([say("Done.")])
    model = FallbackModel(on_openai(first), on_openai(second), fallback_on=(Exception,))
    assert killed_by(run, agent_on(model), LOOP, conversation_id=session_id).order
    assert (len(first.requests), second.requests) == (1, [])


@pytest.mark.parametrize("query", ["needle", None])
def test_a_fallback_at_every_step_hides_no_loop_and_makes_none(run, scripted, query):
    down = scripted([Reply(status=503)])
    up = scripted(lambda r: call("search", query=query or str(r.step)) if r.step < 9 else say("Done."))
    agent = agent_on(FallbackModel(on_openai(down), on_anthropic(up)), tool()[0])
    if query:
        assert (killed_by(run, agent, LOOP).finding.detector, len(up.requests)) == ("repeat", 5)
    else:
        assert run(agent, HEALTHY) == "Done."


def test_a_tool_that_asks_for_a_retry_without_end_is_stopped(run, scripted):
    def search(query: str) -> str:
        raise ModelRetry("Try again.")

    model = scripted([call("search", query="needle")] * 40 + [say("Done.")])
    assert "search" in killed_by(run, agent_on(on_openai(model), search), LOOP).reason
    assert len(model.requests) <= 5


class Verdict(BaseModel):
    is_spam: bool


@pytest.mark.parametrize(
    ("reply", "output"),
    [(call("final_result", is_spam="perhaps"), Verdict), (say("Perhaps."), Verdict), (say("Hm."), str)],
)
def test_an_answer_that_is_turned_down_without_end_is_stopped(scripted, reply, output):
    model = scripted([reply])
    agent = agent_on(on_openai(model), output_type=output)

    @agent.output_validator
    def turn_down(_):
        raise ModelRetry("Be sure.")

    assert killed_by(asyncio.run, whole(agent, LOOP)).finding
    assert len(model.requests) <= 9


def test_the_same_structured_answer_to_many_questions_is_spared(scripted, recorded):
    async def chat():
        history = []
        for topic in ("price", "colour", "weight", "maker", "warranty", "delivery", "returns", "size"):
            result = await agent.run(
                f"Is a mail on {topic} spam?", message_history=history, conversation_id="c"
            )
            history = result.all_messages()
        return result.output

    agent = agent_on(on_openai(scripted([call("final_result", is_spam=False)])), output_type=Verdict)
    assert asyncio.run(chat()) == Verdict(is_spam=False)
    assert [(one.session_id, one.verdict, one.runs, one.llm_calls) for one in recorded()] == [
        ("c", "ok", 8, 8)
    ]


def test_a_toolsets_result_is_judged_without_its_metadata(run, scripted):
    def search(query: str) -> ToolReturn:
        return ToolReturn("No results.", metadata={"request": next(serials)})

    model, serials = scripted([call("web_search", query="needle")] * 40 + [say("Done.")]), count()
    agent = agent_on(on_openai(model), toolsets=[FunctionToolset([search]).prefixed("web")])
    assert killed_by(run, agent, LOOP).reason == "web_search ran 5 times with the same arguments and result"


@pytest.mark.parametrize("pause", [ApprovalRequired, CallDeferred])
@pytest.mark.parametrize("loops", [False, True])
def test_a_deferred_call_counts_once_when_it_has_its_result(scripted, recorded, pause, loops):
    def search(context: RunContext, query: str) -> str:
        if not context.tool_call_approved:
            raise pause
        return f"Page {query}."

    async def converse():
        result = await agent.run(HEALTHY, conversation_id="chat")
        while isinstance(asked := result.output, DeferredToolRequests):
            results = DeferredToolResults(
                calls={one.tool_call_id: f"Page {one.args}." for one in asked.calls},
                approvals={one.tool_call_id: True for one in asked.approvals},
            )
            result = await agent.run(message_history=result.all_messages(), deferred_tool_results=results)
        return result.output

    model = scripted(
        lambda r: call("search", query="0" if loops else str(r.step)) if r.step < 7 else say("Done.")
    )
    agent = agent_on(on_openai(model), search, output_type=[str, DeferredToolRequests])
    assert killed_by(asyncio.run, converse()).finding if loops else asyncio.run(converse()) == "Done."
    assert [(one.runs, one.tool_calls) for one in recorded()] == [(1, 5 if loops else 7)]


def test_agents_that_delegate_to_each_other_without_end_are_stopped(run, scripted):
    def asking(other):
        async def ask(task: str) -> str:
            return await whole(agents[other], task)

        return ask

    model = scripted(
        lambda _: call("ask", task="Plan the trip.") if len(model.requests) < 30 else say("Done.")
    )
    agents = {one: agent_on(on_openai(model), asking(other), name=one) for one, other in ("ab", "ba")}
    assert killed_by(run, agents["a"], "Plan the trip.").finding.detector == "delegation"
    assert len(model.requests) <= 9


def test_agents_that_are_given_work_side_by_side_are_spared(run, scripted, recorded):
    async def ask(context: RunContext, task: str) -> str:
        return await whole(worker, task, usage=context.usage)

    def reply(request):
        if speaker(request) == "boss":
            batch = Reply(calls=[Call("ask", {"task": f"Check part {part}."}) for part in range(6)])
            return say("Done.") if request.step else batch
        return say(f"Did: {request.prompt}") if request.step else call("search", query="manual")

    model = on_openai(scripted(reply))
    worker = agent_on(model, tool()[0])
    assert run(agent_on(model, ask, name="boss"), HEALTHY) == "Done."
    assert [(one.verdict, one.llm_calls, one.tool_calls) for one in recorded()] == [("ok", 14, 12)]


def test_after_a_kill_the_same_prompt_is_refused_and_a_new_one_goes_on(run, scripted):
    model = scripted(lambda request: call("search", query="needle") if request.prompt == LOOP else say("Hi."))
    agent = agent_on(on_openai(model), tool()[0])
    assert [killed_by(run, agent, LOOP, conversation_id="chat").session_id for _ in range(2)] == ["chat"] * 2
    assert len(model.requests) == 5
    assert run(agent, "Say hello.", conversation_id="chat") == "Hi."


def test_strangers_who_start_from_one_stock_history_share_no_session(recorded):
    agent = agent_on(own_model(lambda _: None)[0])
    stock = asyncio.run(agent.run("An example.")).all_messages()
    for options in ({}, {}, {"conversation_id": "new"}, {"conversation_id": "new"}):
        asyncio.run(whole(agent, HEALTHY, message_history=stock, **options))
    assert len(recorded()) == 5


def test_an_order_on_a_user_goes_by_the_runs_user_id(run, server, session_id):
    server.kill(user=session_id)
    loopstop.init(url=server.url)
    agent = agent_on(own_model(lambda _: None)[0])
    assert killed_by(run, agent, HEALTHY, user_id=session_id).order.match.user == session_id
    assert run(agent, HEALTHY, user_id="someone else") == "Done."


def test_an_agent_is_still_named_after_its_variable(server):
    async def iterate():
        barred_by_name = Agent(own_model(lambda _: None)[0])
        async with barred_by_name.iter(HEALTHY):
            pass

    server.kill(agent="barred_by_name")
    loopstop.init(url=server.url)
    assert killed_by(asyncio.run, iterate()).order.match.agent == "barred_by_name"


def test_its_own_instrumentation_goes_on_with_no_content_and_doubles_nothing(run, scripted, recorded):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracing = Instrumentation(InstrumentationSettings(tracer_provider=provider, include_content=False))
    agent = agent_on(on_openai(scripted([call("search", query="needle")])), tool()[0], capabilities=[tracing])
    killed_by(run, agent, LOOP)
    spans = exporter.get_finished_spans()
    assert [span.name for span in spans].count("execute_tool search") == 5
    assert {span.instrumentation_scope.name for span in spans} == {"pydantic-ai"}
    assert "needle" not in "".join(span.to_json() for span in spans)
    assert [(one.llm_calls, one.tool_calls) for one in recorded()] == [(5, 5)]


def test_the_example_is_stopped():
    assert_example_is_stopped("pydantic_ai_agent.py")


def test_init_may_come_last():
    program = """
import runpy, loopstop
from pydantic_ai import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel

researcher = runpy.run_path("examples/pydantic_ai_agent.py")["researcher"]
own = FunctionModel(lambda *_: ModelResponse([ToolCallPart("search_web", {"query": "Acme"})]))
loopstop.init()
for model in (None, own):
    try:
        researcher.run_sync("Revenue?", model=model)
    except loopstop.AgentKilled as killed:
        print("after", killed.finding.after_llm_calls)
"""
    assert [line for line in run_program(program) if line.startswith("after")] == ["after 5"] * 2
