import copy

import anthropic
import pytest

import loopstop
from loopstop._internal.formats import anthropic_messages
from loopstop.testing import call, say
from tests.frameworks.contract import LOOP, Contract, tool, way
from tests.frameworks.programs import assert_example_is_stopped

OPTIONS = {"model": "m", "max_tokens": 1024, "system": "Be brief."}


def client(model, kind=anthropic.Anthropic):
    return kind(base_url=model.anthropic_url, api_key="scripted")


def calls_in(reply):
    return [block for block in reply.content if block.type == "tool_use"]


def result(search, call):
    return search(**call.input) if call.name == "search" else f"There is no tool {call.name}."


def answer(messages, reply, results):
    blocks = [
        {"type": "tool_result", "tool_use_id": call.id, "content": text}
        for call, text in zip(calls_in(reply), results, strict=True)
    ]
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": blocks}]


def loop(send, search, prompt):
    messages = [{"role": "user", "content": prompt}]
    while calls := calls_in(reply := send(messages=messages, **OPTIONS)):
        answer(messages, reply, [result(search, call) for call in calls])
    return reply.content[0].text


async def loop_async(send, search, prompt):
    messages = [{"role": "user", "content": prompt}]
    while calls := calls_in(reply := await send(messages=messages, **OPTIONS)):
        found = [result(search, call) for call in calls]
        answer(messages, reply, [one if isinstance(one, str) else await one for one in found])
    return reply.content[0].text


def create(model, search, prompt):
    with client(model) as api:
        return loop(api.messages.create, search, prompt)


def streamed(model, search, prompt):
    def send(**request):
        with api.messages.stream(**request) as stream:
            return stream.get_final_message()

    with client(model) as api:
        return loop(send, search, prompt)


def tool_runner(model, search, prompt):
    with client(model) as api:
        messages, tools = [{"role": "user", "content": prompt}], [anthropic.beta_tool(search)]
        return (
            api.beta.messages.tool_runner(messages=messages, tools=tools, **OPTIONS)
            .until_done()
            .content[0]
            .text
        )


async def create_async(model, search, prompt):
    async with client(model, anthropic.AsyncAnthropic) as api:
        return await loop_async(api.messages.create, search, prompt)


async def streamed_async(model, search, prompt):
    async def send(**request):
        async with api.messages.stream(**request) as stream:
            return await stream.get_final_message()

    async with client(model, anthropic.AsyncAnthropic) as api:
        return await loop_async(send, search, prompt)


@pytest.mark.parametrize(
    "way",
    [way(create), way(streamed, streams=True), way(tool_runner), way(create_async), way(streamed_async)],
)
class TestAnthropicClient(Contract):
    gates_tools = False


def test_a_cache_marker_that_moves_and_thinking_that_differs_hide_no_loop(scripted, recorded):
    def send(messages, **options):
        marked = copy.deepcopy(messages)
        for number, message in enumerate(marked):
            if message["role"] == "assistant":
                thought = {"type": "thinking", "thinking": f"Idea {number}", "signature": "-"}
                message["content"] = [thought, *message["content"]]
        if isinstance(marked[-1]["content"], list):
            marked[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
        return api.messages.create(messages=marked, **options)

    model = scripted([call("search", query="needle")] * 20 + [say("I give up.")])
    with client(model) as api, pytest.raises(loopstop.AgentKilled):
        loop(send, tool()[0], LOOP)
    assert [report.llm_calls for report in recorded()] == [5]


def test_cached_tokens_count_as_input():
    usage = {"input_tokens": 5, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 95}
    answer = anthropic_messages.read_answer({"usage": usage})
    assert (answer.input_tokens, answer.cache_read_tokens, answer.cache_write_tokens) == (1000, 900, 95)


def test_the_example_is_stopped():
    assert_example_is_stopped("anthropic_agent.py")
