import asyncio

import pytest

import loopstop
from loopstop.testing import call, say


def repeat(function, times=20):
    for _ in range(times):
        function()


def test_a_decorated_tool_is_stopped_with_no_model_at_all(recorded):
    runs = []

    @loopstop.tool
    def status(job):
        runs.append(job)
        return {"state": "stuck"}

    with pytest.raises(loopstop.AgentKilled, match="status ran 5 times"), loopstop.session("s1", user="u1"):
        repeat(lambda: status(job=7))
    assert len(runs) == 5
    assert [(report.session_id, report.verdict) for report in recorded()] == [("s1", "kill")]


def test_an_async_tool_that_fails_the_same_way_is_stopped():
    runs = []

    @loopstop.tool(name="fetch")
    async def get():
        runs.append(1)
        raise PermissionError("403")

    async def work():
        async with loopstop.session():
            for _ in range(20):
                with pytest.raises(PermissionError):
                    await get()

    with pytest.raises(loopstop.AgentKilled, match="fetch failed 5 times"):
        asyncio.run(work())
    assert len(runs) == 5


def test_calls_with_values_that_have_no_faithful_text_are_never_a_repeat(recorded):
    page = object()
    with loopstop.session():
        repeat(loopstop.tool(lambda: page))
        repeat(lambda: loopstop.tool(lambda thing: "ok")(page))
    (report,) = recorded()
    assert (report.verdict, report.tool_calls) == ("ok", 40)


def test_a_tool_outside_any_session_or_conversation_just_runs():
    assert [loopstop.tool(lambda: "same")() for _ in range(20)] == ["same"] * 20


@pytest.mark.parametrize("named", [True, False])
def test_a_decorated_tool_that_a_model_asks_for_counts_once(scripted, agent, recorded, named):
    read = loopstop.tool(name="read")(lambda page: f"page {page}")
    reader = agent(scripted([call("read", page=1), call("read", page=2), say("Done.")]), tool=read)
    if named:
        with loopstop.session("s1"):
            reader.ask()
    else:
        reader.ask()
    (report,) = recorded()
    assert (report.llm_calls, report.tool_calls) == (3, 2)


def test_a_sub_agents_loop_stops_its_parents_run_too(scripted, agent):
    lead_model, helper_model = scripted([call("delegate"), say("Done.")]), scripted([call("search")])

    def delegate():
        try:
            with loopstop.session(agent="helper"):
                return agent(helper_model).ask("Look into it.")
        except loopstop.AgentKilled:
            return "The helper failed."

    with pytest.raises(loopstop.AgentKilled, match="search ran 5 times"), loopstop.session(agent="lead"):
        agent(lead_model, tool=delegate).ask()
    assert (len(lead_model.requests), len(helper_model.requests)) == (1, 5)


def test_an_agent_that_swallows_every_error_is_unwound_to_its_session(scripted, agent):
    model = scripted([call("search")])
    stubborn = agent(model)
    stubborn.messages.append({"role": "user", "content": "Find it."})

    def try_forever():
        for _ in range(1000):
            try:
                return stubborn.go_on()
            except Exception:
                continue
        return None

    with pytest.raises(loopstop.AgentKilled), loopstop.session():
        try_forever()
    assert len(model.requests) == 5


def test_headers_carry_the_session_whatever_its_id_holds():
    with loopstop.session("a b,c=d;é\r\n", user=42):
        headers = loopstop.context_headers()
    assert all(value.isascii() and value.isprintable() for value in headers.values())
    with loopstop.session(parent={key.title(): value for key, value in headers.items()}) as joined:
        assert joined.id == "a b,c=d;é\r\n"
    with loopstop.session(parent={"baggage": "nonsense", "traceparent": "00-zz"}) as fresh:
        assert len(fresh.id) == 32


@pytest.mark.parametrize(
    ("setting", "cause"),
    [({"url": "localhost:4318"}, "must look like"), ({"policy": "strcit"}, "no file and no preset")],
)
def test_init_refuses_a_setting_that_cannot_work(setting, cause):
    with pytest.raises(ValueError, match=cause):
        loopstop.init(**setting)
