import asyncio

import pytest
from langchain_classic.agents import AgentExecutor, create_react_agent, create_tool_calling_agent
from langchain_core.language_models import FakeListLLM
from langchain_core.prompts import ChatPromptTemplate, PromptTemplate
from langchain_core.tools import tool as as_tool

import loopstop
from tests.frameworks.contract import Contract, tool, way
from tests.frameworks.langchain_parts import chat


def executor(model, search):
    prompt = ChatPromptTemplate([("user", "{input}"), ("placeholder", "{agent_scratchpad}")])
    tools = [as_tool(search)]
    return AgentExecutor(
        agent=create_tool_calling_agent(chat(model), tools, prompt), tools=tools, max_iterations=None
    )


def invoke(model, search, prompt):
    return executor(model, search).invoke({"input": prompt})["output"]


async def astream(model, search, prompt):
    return [chunk async for chunk in executor(model, search).astream({"input": prompt})][-1]["output"]


@pytest.mark.parametrize("way", [way(invoke, streams=True), way(astream)])
class TestAgentExecutor(Contract):
    pass


def react(search, queries):
    replies = [f"I should look.\nAction: search\nAction Input: {query}" for query in queries]
    prompt = PromptTemplate.from_template("{tools} {tool_names}\n{input}\nThought: {agent_scratchpad}")
    tools = [as_tool(search)]
    agent = create_react_agent(FakeListLLM(responses=[*replies, "Final Answer: Done."]), tools, prompt)
    return AgentExecutor(agent=agent, tools=tools, max_iterations=None)


@pytest.mark.parametrize(
    "run",
    [
        lambda agent, given: list(agent.stream(given))[-1],
        lambda agent, given: asyncio.run(agent.ainvoke(given)),
    ],
    ids=["stream", "ainvoke"],
)
def test_a_react_agent_on_a_completion_model_is_stopped_only_if_it_loops(run, recorded):
    assert run(react(tool()[0], range(12)), {"input": "Read it all."})["output"] == "Done."
    search, runs = tool()
    with pytest.raises(loopstop.AgentKilled):
        run(react(search, ["needle"] * 20), {"input": "Find the needle."})
    assert len(runs) == 6
    assert sorted((r.verdict, r.llm_calls, r.tool_calls) for r in recorded()) == [
        ("kill", 6, 6),
        ("ok", 13, 12),
    ]
