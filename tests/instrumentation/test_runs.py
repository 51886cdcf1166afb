"""Which requests are one conversation, and what a kill does and does not reach afterwards."""

import asyncio
import contextlib
import time

import openai
import pytest

import loopstop
from loopstop.testing import call, say

TASK = {"role": "user", "content": "Find it."}


def search_unless_greeted(request):
    return say("Hello.") if request.prompt == "Say hello." else call("search", query="acme")


def exchange(reply):
    return [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "No results."}]


def grown(replies):
    return [TASK, *(message for reply in replies for message in exchange(reply))]


def elided(replies):
    older = [m | {"content": "[elided]"} if isinstance(m, dict) else m for m in grown(replies[:-1])[1:]]
    return [TASK, *older, *grown(replies[-1:])[1:]]


HISTORIES = {
    "older results elided": elided,
    "only the last exchange": lambda replies: grown(replies[-1:]),
    "a reminder that is not kept": lambda replies: [
        *grown(replies),
        {"role": "user", "content": "Be brief."},
    ],
    "a countdown": lambda replies: [
        *grown(replies),
        {"role": "user", "content": f"{30 - len(replies)} steps left."},
    ],
    "results alone, as the user": lambda replies: (
        [TASK] + [{"role": "user", "content": "None."}] * len(replies)
    ),
    "results alone, as a function": lambda replies: (
        [TASK] + [{"role": "function", "content": "None."}] * len(replies)
    ),
}


def run(client, history, steps=20):
    replies = []
    for _ in range(steps):
        replies.append(
            client.chat.completions.create(model="m", messages=history(replies)).choices[0].message
        )


@pytest.mark.parametrize("style", HISTORIES)
def test_a_loop_is_one_session_and_is_stopped_however_it_keeps_its_history(scripted, agent, recorded, style):
    model = scripted(search_unless_greeted)
    with pytest.raises(loopstop.AgentKilled):
        run(agent(model).client, HISTORIES[style])
    assert (len(model.requests), len(recorded())) == (5, 1)


def test_a_new_screenshot_beside_the_same_result_is_progress(scripted, agent):
    def with_screenshot(replies):
        image = {"type": "image_url", "image_url": {"url": f"https://example.org/{len(replies)}.png"}}
        return [*grown(replies), {"role": "user", "content": [image]}]

    model = scripted(search_unless_greeted)
    run(agent(model).client, with_screenshot)
    assert len(model.requests) == 20


def test_tools_given_as_a_generator_reach_the_model(scripted, agent):
    model, tool = scripted([say("Hello.")]), {"type": "function", "function": {"name": "search"}}
    agent(model).client.chat.completions.create(model="m", messages=[TASK], tools=iter([tool]))
    assert model.requests[0].body["tools"] == [tool]


@pytest.fixture
def killed(scripted, agent):
    """Gives an agent that has just been killed, its model, and the exception."""

    def kill():
        model = scripted(search_unless_greeted)
        looping = agent(model)
        with pytest.raises(loopstop.AgentKilled) as caught:
            looping.ask()
        return looping, model, caught.value

    return kill


@pytest.mark.parametrize("telling", [str, repr, lambda kill: kill.reason, lambda kill: type(kill).__name__])
def test_telling_the_model_of_the_kill_revives_nothing_and_a_new_prompt_still_may_go_on(killed, telling):
    looping, model, kill = killed()
    with pytest.raises(loopstop.AgentKilled):
        looping.ask(f"That failed: {telling(kill)}")
    assert len(model.requests) == 5
    assert looping.ask("Say hello.") == "Hello."


def test_a_handler_with_ever_new_words_revives_a_conversation_only_once(killed):
    looping, model, _ = killed()
    for attempt in range(8):
        with pytest.raises(loopstop.AgentKilled):
            looping.ask(f"Something broke. This is attempt {attempt}.")
    assert len(model.requests) == 10


def test_retrying_without_a_break_is_no_pause(killed, agent, tmp_path):
    (tmp_path / "policy.toml").write_text("[pacing]\nseconds = 1.5")
    loopstop.init(policy=tmp_path / "policy.toml")
    with loopstop.session():
        looping, model, _ = killed()
        assert agent(model).ask("Say hello.") == "Hello."
        for _ in range(20):
            looping.messages.clear()
            with pytest.raises(loopstop.AgentKilled):
                looping.ask()
            time.sleep(0.1)
    assert len(model.requests) == 6


def test_after_a_kill_the_next_turn_may_open_with_a_tool_or_an_embedding(killed):
    with loopstop.session():
        looping, _, _ = killed()
        with pytest.raises(openai.NotFoundError):
            looping.client.embeddings.create(model="m", input="Say hello.")
        assert loopstop.tool(lambda: "context")() == "context"
        assert looping.ask("Say hello.") == "Hello."


def test_a_model_call_inside_a_plain_tool_does_not_change_the_run_that_headers_carry(scripted, agent):
    carried = []

    def tool():
        carried.append(loopstop.context_headers())
        agent(scripted([say("A summary.")])).ask("Summarise.")
        carried.append(loopstop.context_headers())
        return "done"

    with loopstop.session():
        agent(scripted([call("delegate"), say("Done.")]), tool=tool).ask()
    assert carried[0] == carried[1]


def test_a_task_that_outlives_its_block_is_never_unwound(killed):
    async def stubborn():
        looping, model, _ = killed()
        for _ in range(20):
            with contextlib.suppress(loopstop.AgentKilled):
                looping.go_on()
        return len(model.requests)

    async def leave_it_running():
        with loopstop.session():
            task = asyncio.create_task(stubborn())
        return await task

    assert asyncio.run(leave_it_running()) == 5
