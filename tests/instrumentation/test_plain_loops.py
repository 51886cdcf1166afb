"""Loops with no decorator and no block, in which only the stack or the words show what belongs together."""

import contextvars

import pytest

import loopstop
from loopstop.testing import call, say
from tests.processes import eventually


def by_prompt(request):
    if request.prompt == "Manage.":
        return call("research", topic=f"topic {request.step}") if request.step < 3 else say("Done.")
    return call("search", query=request.prompt) if request.step < 12 else say(f"All on {request.prompt}.")


def test_sub_agents_in_a_plain_tool_are_part_of_the_session_and_the_run(scripted, agent, recorded):
    model, pages = scripted(by_prompt), iter(range(1000))

    def research(topic):
        return " ".join(agent(model, lambda query: f"Page {next(pages)}").ask(topic + part) for part in "ab")

    assert agent(model, research).ask("Manage.") == "Done."
    assert [(one.verdict, one.runs, one.llm_calls) for one in recorded()] == [("ok", 1, len(model.requests))]


def test_an_order_on_the_parent_stops_the_sub_agent_and_any_that_follow(server, scripted, agent):
    def research(topic):
        session_id = loopstop.context_headers()["baggage"].partition("loopstop.session.id=")[2][:32]

        def search(query):
            order = server.kill(session=session_id)
            eventually(lambda: server.acknowledged(order, "received"))
            return "Nothing."

        for _ in range(2):
            with pytest.raises(loopstop.AgentKilled):
                agent(model, search).ask(topic)
        with pytest.raises(loopstop.AgentKilled), loopstop.session(agent="named"):
            agent(model).ask(topic)
        return "They failed."

    loopstop.init(url=server.url)
    model = scripted(by_prompt)
    with pytest.raises(loopstop.AgentKilled):
        agent(model, research).ask("Manage.")
    assert len(model.requests) == 2


def test_an_agent_that_starts_itself_without_end_is_stopped(scripted, agent):
    model = scripted(lambda _: call("delegate") if len(model.requests) < 70 else say("The bottom."))

    def delegate():
        return agent(model, delegate).ask()

    with pytest.raises(loopstop.BudgetExceeded, match="51 agents deep"):
        delegate()


def test_a_function_named_as_the_tool_that_it_offers_is_no_sub_agent_of_its_last_call(
    scripted, agent, recorded
):
    model = scripted([call("extract", name="Ada")])

    def extract(letter):
        reader = agent(model)
        reader.messages.append({"role": "user", "content": letter})
        return reader.request()

    for number in range(8):
        extract(f"Letter {number}")
    assert [one.llm_calls for one in recorded()] == [1] * 8


@pytest.mark.parametrize("lead", ["", "\nAssistant: "])
@pytest.mark.parametrize("finds", [False, True])
def test_one_message_that_grows_is_one_conversation(scripted, agent, recorded, lead, finds):
    model = scripted([say('Action: next_page("acme")')])
    client, prompt = agent(model).client, "Question: what did Acme earn?\n"
    try:
        for page in range(12):
            reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": prompt}])
            prompt += f"{lead}{reply.choices[0].message.content}\nObservation: {page if finds else 'none'}\n"
    except loopstop.AgentKilled:
        pass
    assert [(one.verdict, one.llm_calls) for one in recorded()] == [("ok", 12) if finds else ("kill", 6)]


def test_a_loop_is_caught_however_many_sessions_begin_between_its_steps(agent, scripted):
    greeter, model = scripted([say("Hello.")]), scripted([call("search")])
    others = agent(greeter)

    def search():
        for _ in range(40):
            others.messages = []
            contextvars.Context().run(others.ask)
        return "No results."

    with pytest.raises(loopstop.AgentKilled):
        agent(model, tool=search).ask()
    assert (len(model.requests), len(greeter.requests)) == (5, 200)
