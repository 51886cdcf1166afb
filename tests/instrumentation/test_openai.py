import asyncio
import contextlib
import json
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import loopstop
from loopstop._internal import lifecycle
from loopstop.testing import Call, Reply, call, say

LOOP = [call("search_web", query="acme")] * 40 + [say("I give up.")]
HEALTHY = [*(call("read", page=page) for page in range(12)), say("Done.")]


def by_prompt(request):
    script = LOOP if request.prompt == "loop" else HEALTHY
    return script[min(request.step, len(script) - 1)]


def answer(messages, message):
    calls = [call.model_dump(include={"id", "type", "function"}) for call in message.tool_calls]
    messages.append({"role": "assistant", "tool_calls": calls})
    messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": "No results."})


def test_a_loop_is_stopped_after_five_tool_runs_and_five_requests(scripted, agent, recorded):
    model = scripted(LOOP)
    looping = agent(model)
    with pytest.raises(loopstop.AgentKilled) as caught:
        looping.ask()
    assert (looping.tool_runs, len(model.requests)) == (5, 5)
    (report,) = recorded()
    assert report.findings == report.live_findings == [caught.value.finding]
    assert (report.session_id, report.llm_calls, report.tool_calls) == (caught.value.session_id, 5, 5)
    assert [stop.finding for stop in report.stops] == [caught.value.finding.id]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.finding) == (str(caught.value), caught.value.finding)


def test_a_healthy_agent_is_untouched_and_its_counts_are_the_models(scripted, agent, recorded):
    model = scripted([*(call("read", page=page) for page in range(59)), say("Done.")])
    assert agent(model).ask() == "Done."
    (report,) = recorded()
    assert (report.verdict, report.llm_calls, report.tool_calls, report.runs) == ("ok", 60, 59, 1)
    assert [note[:30] for note in report.notes] == ["No price is known for scripted"]
    assert (report.input_tokens, report.output_tokens) == (model.input_tokens, model.output_tokens)


def test_a_killed_run_stays_killed_and_a_new_prompt_may_go_on(scripted, agent):
    model = scripted(lambda request: say("Hello.") if request.prompt == "Say hello." else LOOP[0])
    looping = agent(model)
    with pytest.raises(loopstop.AgentKilled):
        looping.ask()
    with pytest.raises(loopstop.AgentKilled):
        looping.go_on()
    assert len(model.requests) == 5
    assert looping.ask("Say hello.") == "Hello."


def test_threads_are_judged_apart(scripted, agent):
    model = scripted(by_prompt)
    with ThreadPoolExecutor(6) as threads:
        outcomes = [threads.submit(agent(model).ask, prompt) for prompt in ["loop", "read", "read"] * 2]
    assert [type(outcome.exception()) for outcome in outcomes] == [
        loopstop.AgentKilled,
        type(None),
        type(None),
    ] * 2
    assert len(model.requests) == 2 * 5 + 4 * 13


def test_tasks_are_judged_apart(scripted):
    model = scripted(by_prompt)

    async def work(client, prompt):
        messages = [{"role": "user", "content": prompt}]
        while (
            reply := (await client.chat.completions.create(model="m", messages=messages)).choices[0].message
        ).tool_calls:
            answer(messages, reply)
        return reply.content

    async def both():
        async with openai.AsyncOpenAI(base_url=model.url, api_key="scripted") as client:
            return await asyncio.gather(work(client, "loop"), work(client, "read"), return_exceptions=True)

    killed, finished = asyncio.run(both())
    assert (type(killed), finished, len(model.requests)) == (loopstop.AgentKilled, "Done.", 5 + 13)


def test_the_same_short_job_over_and_over_is_no_loop(scripted, agent, recorded):
    model = scripted([call("get_time"), say("Noon.")])
    assert [agent(model).ask() for _ in range(12)] == ["Noon."] * 12
    assert [report.llm_calls for report in recorded()] == [2] * 12


def test_parallel_calls_each_get_a_span_and_are_one_attempt(scripted, agent, recorded):
    assert agent(scripted([Reply(calls=[Call("ping")] * 8), say("Done.")])).ask() == "Done."
    assert recorded()[0].tool_calls == 8


def whole_stream(client, messages):
    with client.chat.completions.stream(model="m", messages=messages) as stream:
        return stream.get_final_completion().choices[0].message


def abandoned_stream(client, messages, kept=[]):  # noqa: B006
    kept[:] = [client.chat.completions.create(model="m", messages=messages, stream=True)]
    next(kept[0])
    return next(kept[0]).choices[0].delta


def raw_response(client, messages):
    return (
        client.chat.completions.with_raw_response.create(model="m", messages=messages)
        .parse()
        .choices[0]
        .message
    )


def parsed(client, messages):
    return client.chat.completions.parse(model="m", messages=messages).choices[0].message


def trimmed_history(client, messages):
    return (
        client.chat.completions.create(model="m", messages=messages[:1] + messages[1:][-4:])
        .choices[0]
        .message
    )


def generator_of_messages(client, messages):
    return client.chat.completions.create(model="m", messages=(m for m in messages)).choices[0].message


def changing_system_prompt(client, messages):
    system = {"role": "system", "content": f"It is {time.time_ns()}."}
    return client.chat.completions.create(model="m", messages=[system, *messages]).choices[0].message


@pytest.mark.parametrize(
    "send",
    [
        whole_stream,
        abandoned_stream,
        raw_response,
        parsed,
        trimmed_history,
        generator_of_messages,
        changing_system_prompt,
    ],
)
def test_a_loop_is_stopped_however_it_calls_the_client(scripted, agent, send):
    model = scripted(LOOP[:1])
    client, messages = agent(model).client, [{"role": "user", "content": "Find it."}]

    def loop():
        for _ in range(20):
            answer(messages, send(client, messages))

    with pytest.raises(loopstop.AgentKilled):
        loop()
    assert [request.prompt for request in model.requests] == ["Find it."] * 5


def test_retries_of_a_failed_request_are_no_loop_and_its_error_is_the_clients_own(scripted, agent, recorded):
    failures = iter(range(8))

    def script(request):
        if request.step == 0:
            return call("read", page=1)
        return say("Done.") if next(failures, None) is None else Reply(status=500)

    flaky = agent(scripted(script), max_retries=0)
    flaky.messages.append({"role": "user", "content": "Read it."})
    for _ in range(8):
        with pytest.raises(openai.InternalServerError):
            flaky.go_on()
    assert flaky.go_on() == "Done."
    (report,) = recorded()
    assert (report.verdict, report.tool_calls) == ("ok", 1)


def test_polling_at_the_policys_pace_is_spared(scripted, agent, tmp_path):
    (tmp_path / "policy.toml").write_text("[pacing]\nseconds = 0.02")
    loopstop.init(policy=tmp_path / "policy.toml")
    model = scripted([call("status")] * 8 + [say("Ready.")])
    assert agent(model, tool=lambda: time.sleep(0.03) or "pending").ask() == "Ready."


def test_observing_reports_a_loop_once_and_stops_nothing(scripted, agent, caplog):
    loopstop.init(observe=True)
    assert agent(scripted(LOOP)).ask() == "I give up."
    assert caplog.messages == [
        "Loopstop would have stopped this agent: search_web ran 5 times with the same arguments and result."
    ]


def test_huge_results_that_differ_only_at_the_end_are_no_loop(scripted, agent):
    results = ("x" * 300_000 + str(n) for n in range(6))
    model = scripted([call("read")] * 6 + [say("Done.")])
    assert agent(model, tool=lambda: next(results)).ask() == "Done."


def test_a_lone_surrogate_does_not_cost_the_recording(scripted, agent, recorded):
    looping = agent(scripted([call("search", query="cut \ud83d")]))
    with contextlib.suppress(loopstop.AgentKilled):
        looping.ask()
    assert (recorded()[0].verdict, json.loads(looping.messages[1].tool_calls[0].function.arguments)) == (
        "kill",
        {"query": "cut \ud83d"},
    )


def test_a_seeded_host_keeps_its_random_numbers(scripted, agent):
    healthy = agent(scripted(HEALTHY))
    state = random.getstate()
    healthy.ask()
    assert random.getstate() == state


def test_a_stream_that_ends_while_another_thread_holds_the_lock_waits_for_nobody(scripted, agent, recorded):
    client = agent(scripted([say("Hello.")])).client
    stream = client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": "Hi"}], stream=True
    )
    with ThreadPoolExecutor(1) as other, lifecycle.runtime().lock:
        other.submit(stream.close).result(60)
    assert recorded()[0].llm_calls == 1
