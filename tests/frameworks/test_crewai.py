import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool

from tests.frameworks.contract import Contract, way


def chat(model, **options):
    return LLM(model="openai/gpt-4o-mini", base_url=model.url, api_key="scripted", **options)


def agent_on(llm, *functions, role="Researcher", **options):
    tools = [tool(one) for one in functions]
    return Agent(role=role, goal="Help.", backstory="Able.", llm=llm, tools=tools, max_iter=999, **options)


def task_for(agent, prompt, **options):
    return Task(description=prompt, expected_output="An answer.", agent=agent, **options)


def crew_of(agent, prompt, **options):
    return Crew(agents=[agent], tasks=[task_for(agent, prompt)], **options)


def kicked_off(model, search, prompt):
    return crew_of(agent_on(chat(model), search), prompt).kickoff().raw


def streamed(model, search, prompt):
    stream = crew_of(agent_on(chat(model), search), prompt, stream=True).kickoff()
    list(stream)
    return stream.result.raw


async def awaited(model, search, prompt):
    return (await crew_of(agent_on(chat(model), search), prompt).akickoff()).raw


def agent_alone_on_anthropic(model, search, prompt):
    llm = LLM(model="anthropic/claude-sonnet-4-5", base_url=model.anthropic_url, api_key="scripted")
    return agent_on(llm, search).kickoff(prompt).raw


@pytest.mark.parametrize(
    "way",
    [way(kicked_off), way(streamed, streams=True), way(awaited, in_thread=True), way(agent_alone_on_anthropic)],
)
class TestCrewAI(Contract):
    pass
