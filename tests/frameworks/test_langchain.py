import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from tests.frameworks.contract import Contract, way
from tests.frameworks.langchain_parts import asking, chat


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
