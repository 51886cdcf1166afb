import pytest
from strands import Agent, tool
from strands.models.anthropic import AnthropicModel
from strands.models.openai import OpenAIModel
from strands.models.openai_responses import OpenAIResponsesModel

from tests.frameworks.contract import Contract, way


def chat(model, kind=OpenAIModel):
    return kind(client_args={"base_url": model.url, "api_key": "scripted"}, model_id="m")


def agent_on(provider, *functions, **options):
    return Agent(provider, tools=[tool(one) for one in functions], callback_handler=None, **options)


def called(model, search, prompt):
    return str(agent_on(chat(model), search)(prompt)).strip()


async def invoked_on_anthropic(model, search, prompt):
    client = {"base_url": model.anthropic_url, "api_key": "scripted"}
    provider = AnthropicModel(client_args=client, model_id="m", max_tokens=100)
    return str(await agent_on(provider, search).invoke_async(prompt)).strip()


async def streamed_on_responses(model, search, prompt):
    events = agent_on(chat(model, OpenAIResponsesModel), search).stream_async(prompt)
    return "".join([event["data"] async for event in events if "data" in event])


@pytest.mark.parametrize(
    "way", [way(called, streams=True), way(invoked_on_anthropic), way(streamed_on_responses)]
)
class TestStrands(Contract):
    pass
