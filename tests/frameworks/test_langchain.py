import asyncio
import operator
import time
from functools import reduce

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware, ToolRetryMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool as as_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import loopstop
from loopstop.testing import call
from tests.frameworks.contract import FOR_EVER, HEALTHY, LOOP, Contract, tool, way
from tests.frameworks.langchain_parts import Local, asking, chat, needle, on_thread, three_pages
from tests.frameworks.programs import assert_example_is_stopped, run_program


def invoke(model, search, prompt):
    return create_agent(chat(model), [search]).invoke(asking(prompt))["messages"][-1].text


async def ainvoke(model, search, prompt):
    return (await create_agent(chat(model), [search]).ainvoke(asking(prompt)))["messages"][-1].text


def graph_streamed_on_anthropic(model, search, prompt):
    claude = ChatAnthropic(model="m", base_url=model.anthropic_url, api_key="scripted").bind_tools([search])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": claude.invoke(state["messages"])})
    graph.add_node("tools", ToolNode([search]))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    *_, (_, state) = graph.compile().stream(asking(prompt), stream_mode=["messages", "values"])
    return state["messages"][-1].text


async def events_on_responses(model, search, prompt):
    agent = create_agent(chat(model, use_responses_api=True), [search])
    events = [event async for event in agent.astream_events(asking(prompt), {"recursion_limit": 1000})]
    return events[-1]["data"]["output"]["messages"][-1].text


@pytest.mark.parametrize(
    "way",
    [way(invoke), way(ainvoke), way(graph_streamed_on_anthropic, streams=True), way(events_on_responses)],
)
class TestLangChain(Contract):
    pass


async def drained(stream):
    return [item async for item in stream]


CALLED = {
    "invoke": lambda agent, given: agent.invoke(given),
    "stream": lambda agent, given: list(agent.stream(given, stream_mode="messages")),
    "batch": lambda agent, given: agent.batch([given]),
    "ainvoke": lambda agent, given: asyncio.run(agent.ainvoke(given)),
    "astream": lambda agent, given: asyncio.run(drained(agent.astream(given, stream_mode="messages"))),
}


@pytest.mark.parametrize("called", CALLED.values(), ids=list(CALLED))
def test_a_model_of_another_provider_is_counted_and_stopped(called, recorded):
    called(create_agent(Local(script=three_pages), [tool()[0]]), asking(HEALTHY))
    model, (search, runs) = Local(script=needle), tool()
    with pytest.raises(loopstop.AgentKilled):
        called(create_agent(model, [search]), asking(LOOP))
    assert (len(model.requests), len(runs)) == (5, 5)
    counts = [(r.verdict, r.llm_calls, r.tool_calls, r.input_tokens, r.output_tokens) for r in recorded()]
    assert sorted(counts) == [("kill", 5, 5, 50, 10), ("ok", 4, 3, 40, 8)]


def test_one_loop_in_a_batch_leaves_the_other_inputs_alone():
    model = Local(script=lambda messages: (needle if messages[0].text == LOOP else three_pages)(messages))
    agent = create_agent(model, [tool()[0]])
    killed, state = agent.batch([asking(LOOP), asking(HEALTHY)], return_exceptions=True)
    assert (type(killed), state["messages"][-1].text) == (loopstop.AgentKilled, "Done.")


def test_an_endless_reply_of_another_provider_is_cut_off_between_tokens(server, session_id):
    class Endless(Local):
        def _stream(self, messages, stop=None, **options):
            server.kill(session=session_id)
            while True:
                yield ChatGenerationChunk(message=AIMessageChunk("and "))
                time.sleep(0.01)

    loopstop.init(url=server.url)
    agent = create_agent(Endless(script=needle))
    with pytest.raises(loopstop.AgentKilled):
        list(agent.stream(asking("Go on."), on_thread(session_id), stream_mode="messages"))


SENT = {
    "invoke": lambda model, messages: model.invoke(messages),
    "stream": lambda model, messages: reduce(operator.add, model.stream(messages)),
    "ainvoke": lambda model, messages: asyncio.run(model.ainvoke(messages)),
    "astream": lambda model, messages: reduce(operator.add, asyncio.run(drained(model.astream(messages)))),
    "retrying": lambda model, messages: model.with_retry(wait_exponential_jitter=False).invoke(messages),
    "falling back": lambda model, messages: model.with_fallbacks([model]).invoke(messages),
}


@pytest.mark.parametrize("send", SENT.values(), ids=list(SENT))
@pytest.mark.parametrize("provider", ["openai", "local"])
def test_a_hand_written_loop_is_stopped(send, provider, scripted, recorded):
    served = scripted(lambda _: call("search", query="needle"))
    model = (
        chat(served, default_headers={"Connection": "close"})
        if provider == "openai"
        else Local(script=needle)
    )
    (search, runs), messages = tool(), [HumanMessage(LOOP)]

    def loop():
        for _ in range(20):
            messages.append(reply := send(model, messages))
            messages.append(as_tool(search).invoke(reply.tool_calls[0]))

    with pytest.raises(loopstop.AgentKilled, match="search ran 5 times"):
        loop()
    assert (len((served if provider == "openai" else model).requests), len(runs)) == (5, 5)
    assert [(report.llm_calls, report.tool_calls) for report in recorded()] == [(5, 5)]


def test_a_reply_from_the_cache_costs_no_tokens(recorded):
    model = Local(script=lambda _: "Hello.", cache=InMemoryCache())
    with loopstop.session():
        assert [model.invoke("Hi.").text for _ in range(2)] == ["Hello."] * 2
    assert [(report.llm_calls, report.input_tokens) for report in recorded()] == [(2, 10)]


@pytest.mark.parametrize("called", [CALLED["invoke"], CALLED["ainvoke"]], ids=["sync", "async"])
def test_no_retry_fallback_or_error_handler_gets_to_see_a_kill(called):
    seen = []

    def retry_on(error):
        seen.append(error)
        return True

    model, spare, (search, runs) = Local(script=needle), Local(script=lambda _: "Sorry."), tool()
    middleware = [
        ModelFallbackMiddleware(spare),
        ModelRetryMiddleware(retry_on=retry_on),
        ToolRetryMiddleware(retry_on=retry_on),
    ]
    agent = create_agent(model, [search], middleware=middleware)
    graph = StateGraph(MessagesState).add_edge(START, "agent")
    graph.add_node(
        "agent", agent.with_fallbacks([create_agent(spare)]), error_handler=lambda s: seen.append(s)
    )
    with pytest.raises(loopstop.AgentKilled):
        called(graph.compile(), asking(LOOP))
    assert (len(model.requests), len(runs), spare.requests, seen) == (5, 5, [], [])


def test_a_kill_during_an_awaited_request_is_not_retried(server, session_id):
    class Slow(Local):
        async def _agenerate(self, messages, stop=None, **options):
            await asyncio.to_thread(server.kill, session=session_id)
            await asyncio.sleep(FOR_EVER)

    loopstop.init(url=server.url)
    seen = []
    agent = create_agent(Slow(script=needle), middleware=[ModelRetryMiddleware(retry_on=seen.append)])
    with pytest.raises(loopstop.AgentKilled):
        asyncio.run(agent.ainvoke(asking(LOOP), on_thread(session_id)))
    assert seen == []


def test_a_failing_tool_fails_as_it_would_without_loopstop():
    def search(query: str) -> str:
        """Search the archive."""
        raise KeyError(query)

    with pytest.raises(KeyError, match="needle"):
        create_agent(Local(script=needle), [search]).invoke(asking(LOOP))


def test_the_hosts_own_tracing_is_whole_and_gets_nothing_of_ours(scripted, recorded):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer, spans = provider.get_tracer("host"), {}

    class Tracing(BaseCallbackHandler):
        """As instrumentors of LangChain work."""

        def start(self, *_, run_id, **__):
            spans[run_id] = tracer.start_span("step")

        def end(self, *_, run_id, **__):
            spans[run_id].end()

        on_chain_start = on_chat_model_start = on_tool_start = start
        on_chain_end = on_llm_end = on_tool_end = on_chain_error = on_llm_error = on_tool_error = end

    agent = create_agent(chat(scripted(lambda _: call("search", query="needle"))), [tool()[0]])
    with tracer.start_as_current_span("request"), pytest.raises(loopstop.AgentKilled):
        agent.invoke(asking(LOOP), {"callbacks": [Tracing()]})
    assert len(exporter.get_finished_spans()) == len(spans) + 1 > 10
    assert not any(span.attributes for span in exporter.get_finished_spans())
    assert [(report.llm_calls, report.tool_calls) for report in recorded()] == [(5, 5)]


def test_the_example_is_stopped():
    assert_example_is_stopped("langchain_agent.py")


def test_init_may_come_after_the_agent_exists():
    program = """
import loopstop
from langchain.agents import create_agent
from tests.frameworks.langchain_parts import Local, asking, calls

def search_web(query: str) -> str:
    "Search the web."
    return "No results."

model = Local(script=lambda _: calls("search_web", query="needle"))
agent = create_agent(model, [search_web])
loopstop.init()
try:
    agent.invoke(asking("Find it."), {"thread_id": "late"})
except loopstop.AgentKilled as killed:
    print(killed.session_id, len(model.requests))
"""
    assert run_program(program) == ["late 5"]
