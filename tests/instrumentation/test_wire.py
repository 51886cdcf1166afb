"""Replies as other servers and proxies send them."""

import asyncio
import copy
import gzip
import json

import httpx2
import openai
import pytest

import loopstop
from loopstop._internal.formats import anthropic_messages
from loopstop.testing import Reply, say
from tests.processes import eventually

HELLO = [{"role": "user", "content": "Hello."}]
USAGE = {"prompt_tokens": 70, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 64}}


def client(chunks, **headers):
    def answer(_):
        return httpx2.Response(
            200, headers={"content-type": "text/event-stream", **headers}, content=chunks()
        )

    transport = httpx2.MockTransport(answer)
    return openai.OpenAI(
        base_url="http://127.0.0.1/v1", api_key="-", http_client=httpx2.Client(transport=transport)
    )


def events(newline="\n", done=True):
    """Two calls that bear one index, with their arguments in pieces."""
    pieces = [
        {"index": 0, "id": "a", "function": {"name": "read", "arguments": '{"pa'}},
        {"index": 0, "function": {"arguments": 'ge": "é"}'}},
        {"index": 0, "id": "b", "function": {"name": "list", "arguments": ""}},
    ]
    frames = [{"choices": [{"index": 0, "delta": {"tool_calls": [piece]}}]} for piece in pieces]
    frames += [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]},
        {"choices": [], "usage": USAGE},
    ]
    data = [json.dumps(frame, ensure_ascii=False) for frame in frames] + ["[DONE]"] * done
    return "".join(f": keep-alive{newline * 2}data: {one}{newline * 2}" for one in data).encode()


def bytewise(content):
    return lambda: (content[at : at + 1] for at in range(len(content)))


@pytest.mark.parametrize(
    "api",
    [
        client(lambda: iter([events()])),
        client(bytewise(events())),
        client(bytewise(events("\r\n"))),
        client(bytewise(events(done=False))),
        client(bytewise(gzip.compress(events())), **{"content-encoding": "gzip"}),
    ],
    ids=["at once", "bytewise", "crlf", "no end mark", "gzip"],
)
def test_a_stream_is_read_whatever_its_framing_and_reaches_the_host_whole(api, recorded_steps):
    stream = api.chat.completions.create(model="m", messages=HELLO, stream=True)
    assert type(stream) is openai.Stream
    assert len(list(stream)) == 5
    (step,) = recorded_steps()
    assert [(call.id, call.name, call.arguments) for call in step.reply.calls] == [
        ("a", "read", '{"page": "é"}'),
        ("b", "list", "{}"),
    ]
    assert (step.input_tokens, step.output_tokens, step.cache_read_tokens, step.error) == (70, 9, 64, False)


def test_a_stream_that_breaks_is_a_failed_call_and_its_error_is_the_clients_own(recorded_steps):
    def breaking():
        yield events()[:200]
        raise httpx2.ReadError("gone")

    with pytest.raises(openai.APIConnectionError):
        list(client(breaking).chat.completions.create(model="m", messages=HELLO, stream=True))
    assert [(step.error, step.reply) for step in recorded_steps()] == [(True, None)]


@pytest.mark.parametrize(
    "body",
    ["[]", "null", "<html>", '{"choices": 3, "usage": "x"}', '{"choices": [{"message": {"content": 7}}]}'],
)
@pytest.mark.parametrize("framed", ["{}", "data: {}\n\n"])
def test_a_reply_that_makes_no_sense_reaches_the_host_as_it_came(recorded_steps, body, framed):
    content = framed.format(body).encode()
    api = client(lambda: iter([content]), **({"content-type": "application/json"} if framed == "{}" else {}))
    with api.chat.completions.with_streaming_response.create(model="m", messages=HELLO) as response:
        assert response.read() == content
    assert [step.input_tokens for step in recorded_steps()] == [None]


def test_a_raw_response_that_is_read_later_is_counted_and_can_be_copied(scripted, agent, recorded):
    model = scripted([say("Hi.")])
    with agent(model).client.chat.completions.with_streaming_response.create(
        model="m", messages=HELLO
    ) as raw:
        assert raw.parse().choices[0].message.content == "Hi."
    assert copy.deepcopy(raw.http_response).json()["model"] == "m"
    assert [report.input_tokens for report in recorded()] == [model.input_tokens]


def test_the_clients_own_retries_stop_at_an_order(server, scripted, agent, session_id):
    def fail(_):
        order = server.kill(session=session_id)
        eventually(lambda: server.acknowledged(order, "received"))
        return Reply(status=500)

    loopstop.init(url=server.url)
    model = scripted(fail)
    with pytest.raises(loopstop.AgentKilled), loopstop.session(session_id):
        agent(model, max_retries=5).ask()
    assert len(model.requests) == 1


def test_a_task_whose_call_was_cut_off_goes_on_and_its_own_time_outs_still_work(server, scripted, session_id):
    def hang(request):
        if len(model.requests) == 1:
            server.kill(session=session_id)
        return Reply(seconds=3600)

    async def host():
        async with openai.AsyncOpenAI(base_url=model.url, api_key="-") as api:
            with pytest.raises(loopstop.AgentKilled), loopstop.session(session_id):
                await api.chat.completions.create(model="m", messages=HELLO)
            assert asyncio.current_task().cancelling() == 0
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(api.chat.completions.create(model="m", messages=HELLO), 0.05)

    loopstop.init(url=server.url)
    model = scripted(hang)
    asyncio.run(host())


def test_a_huge_history_reaches_the_model_whole_and_its_span_is_bounded(scripted, agent, recorded, tmp_path):
    model = scripted([say("Hi.")])
    huge = agent(model)
    huge.messages += [{"role": "user", "content": f"{n} " + "word " * 200_000} for n in range(20)]
    assert huge.ask() == "Hi."
    assert model.requests[0].messages == huge.messages[:-1]
    assert recorded()[0].llm_calls == 1
    assert (tmp_path / "trace.pb").stat().st_size < 3 << 20


@pytest.mark.parametrize(
    "block",
    [
        lambda word: {"type": "search_result", "source": "wiki", "content": [{"type": "text", "text": word}]},
        lambda word: {"type": "tool_reference", "tool_name": word},
    ],
    ids=["one source", "no source"],
)
def test_results_that_are_not_plain_text_differ_by_their_content_and_not_by_a_cache_marker(block):
    def read(part):
        message = {"role": "user", "content": [{"type": "tool_result", "content": [part]}]}
        return anthropic_messages.read_request({"messages": [message]}).messages[0].results[0].content

    assert read(block("a")) == read(block("a") | {"cache_control": {"type": "ephemeral"}}) != read(block("b"))
