import json

import openai
import pytest

from tests.frameworks.contract import Contract, way

USAGE = {"stream_options": {"include_usage": True}}


def client(model, kind=openai.OpenAI):
    return kind(base_url=model.url, api_key="scripted")


def stream_of(api):
    return getattr(api.chat.completions, "stream", None) or api.beta.chat.completions.stream


def result(search, name, arguments):
    return search(**json.loads(arguments)) if name == "search" else f"There is no tool {name}."


async def result_async(search, name, arguments):
    return await found if not isinstance(found := result(search, name, arguments), str) else found


def chat_loop(send, search, prompt):
    messages = [{"role": "user", "content": prompt}]
    while (reply := send(messages).choices[0].message).tool_calls:
        messages.append(reply)
        for call in reply.tool_calls:
            content = result(search, call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
    return reply.content


async def chat_loop_async(send, search, prompt):
    messages = [{"role": "user", "content": prompt}]
    while (reply := (await send(messages)).choices[0].message).tool_calls:
        messages.append(reply)
        for call in reply.tool_calls:
            content = await result_async(search, call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
    return reply.content


def chat(model, search, prompt):
    with client(model) as api:
        return chat_loop(
            lambda messages: api.chat.completions.create(model="m", messages=messages), search, prompt
        )


def chat_streamed(model, search, prompt):
    def send(messages):
        with stream_of(api)(model="m", messages=messages, **USAGE) as stream:
            return stream.get_final_completion()

    with client(model) as api:
        return chat_loop(send, search, prompt)


async def chat_async(model, search, prompt):
    async with client(model, openai.AsyncOpenAI) as api:
        return await chat_loop_async(
            lambda messages: api.chat.completions.create(model="m", messages=messages), search, prompt
        )


async def chat_async_streamed(model, search, prompt):
    async def send(messages):
        async with stream_of(api)(model="m", messages=messages, **USAGE) as stream:
            return await stream.get_final_completion()

    async with client(model, openai.AsyncOpenAI) as api:
        return await chat_loop_async(send, search, prompt)


def calls_in(response):
    return [item for item in response.output if item.type == "function_call"]


def output(call, text):
    return {"type": "function_call_output", "call_id": call.call_id, "output": text}


def responses(model, search, prompt):
    items = [{"role": "user", "content": prompt}]
    with client(model) as api:
        while calls := calls_in(response := api.responses.create(model="m", input=items)):
            items += [*response.output, *(output(c, result(search, c.name, c.arguments)) for c in calls)]
    return response.output_text


def responses_streamed_on_kept_history(model, search, prompt):
    turn = {"input": prompt}
    with client(model) as api:
        while True:
            *_, last = api.responses.create(model="m", stream=True, **turn)
            if not (calls := calls_in(last.response)):
                return last.response.output_text
            outputs = [output(call, result(search, call.name, call.arguments)) for call in calls]
            turn = {"input": outputs, "previous_response_id": last.response.id}


async def responses_loop_async(send, search, prompt):
    turn = {"input": prompt}
    while calls := calls_in(response := await send(model="m", instructions="Be brief.", **turn)):
        outputs = [output(call, await result_async(search, call.name, call.arguments)) for call in calls]
        turn = {"input": outputs, "previous_response_id": response.id}
    return response.output_text


async def responses_async(model, search, prompt):
    async with client(model, openai.AsyncOpenAI) as api:
        return await responses_loop_async(api.responses.create, search, prompt)


async def responses_async_streamed(model, search, prompt):
    async def send(**request):
        async with api.responses.stream(**request) as stream:
            return await stream.get_final_response()

    async with client(model, openai.AsyncOpenAI) as api:
        return await responses_loop_async(send, search, prompt)


@pytest.mark.parametrize(
    "way",
    [
        way(chat),
        way(chat_streamed, streams=True),
        way(chat_async),
        way(chat_async_streamed),
        way(responses),
        way(responses_streamed_on_kept_history, streams=True),
        way(responses_async),
        way(responses_async_streamed),
    ],
)
class TestOpenAIClient(Contract):
    gates_tools = False
