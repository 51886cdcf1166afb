import asyncio
import gc
import json
from itertools import count

import openai
import pytest
from agents import (
    Agent,
    CustomTool,
    GuardrailFunctionOutput,
    InputGuardrailTripwireTriggered,
    Model,
    ModelResponse,
    ModelRetrySettings,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    Runner,
    SQLiteSession,
    Usage,
    function_tool,
    handoff,
    input_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseCustomToolCall,
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseUsage,
)

import loopstop
from loopstop.testing import Call, Reply, call, say
from tests.frameworks.contract import FOR_EVER, HEALTHY, LOOP, Contract, killed_by, speaker, tool, way
from tests.frameworks.programs import assert_example_is_stopped, run_program
from tests.frameworks.test_openai_client import chat_async

# By default the SDK ends a run at the first call of a tool that does not exist.
UNLIMITED = {"max_turns": None, "run_config": RunConfig(tool_not_found_behavior="return_error_to_model")}


def agent_on(model, *functions, name="finder", kind=OpenAIChatCompletionsModel, **options):
    # Each run has a loop of its own, which a connection must not outlive.
    api = openai.AsyncOpenAI(base_url=model.url, api_key="scripted", default_headers={"Connection": "close"})
    options = {"model_settings": ModelSettings(include_usage=True), "instructions": name, **options}
    return Agent(name, model=kind("m", api), **{"tools": list(map(function_tool, functions)), **options})


async def whole(agent, prompt, **options):
    return await Runner.run(agent, prompt, **UNLIMITED | options)


async def streamed(agent, prompt, **options):
    result = Runner.run_streamed(agent, prompt, **UNLIMITED | options)
    async for _ in result.stream_events():
        pass
    return result


def run_sync(model, search, prompt):
    with asyncio.Runner():
        return Runner.run_sync(agent_on(model, search), prompt, **UNLIMITED).final_output


async def run_on_responses(model, search, prompt):
    return (await whole(agent_on(model, search, kind=OpenAIResponsesModel), prompt)).final_output


async def run_streamed(model, search, prompt):
    return (await streamed(agent_on(model, search), prompt)).final_output


async def run_streamed_on_kept_history(model, search, prompt):
    agent = agent_on(model, search, kind=OpenAIResponsesModel)
    return (await streamed(agent, prompt, auto_previous_response_id=True)).final_output


@pytest.mark.parametrize(
    "way",
    [
        way(run_sync, streams=True),
        way(run_on_responses),
        way(run_streamed),
        way(run_streamed_on_kept_history),
    ],
)
class TestOpenAIAgents(Contract):
    pass


@pytest.fixture(params=[whole, streamed])
def run(request):
    return lambda *args, **options: asyncio.run(request.param(*args, **options))


@pytest.fixture(autouse=True)
def _nothing_is_logged_as_an_error(caplog):
    yield
    gc.collect(1)
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


class OwnModel(Model):
    """Goes through no client. `reply` is given the number of the request, and awaited."""

    def __init__(self, reply):
        self.reply, self.requests = reply, 0

    async def output(self):
        self.requests += 1
        return [await self.reply(self.requests)]

    async def get_response(self, *_, **__):
        return ModelResponse(await self.output(), Usage(1, input_tokens=10, output_tokens=3), None)

    async def stream_response(self, *_, **__):
        usage = ResponseUsage.construct(**vars(Usage(input_tokens=10, output_tokens=3, total_tokens=13)))
        response = Response.construct(id="__fake_id__", output=await self.output(), usage=usage)
        yield ResponseCompletedEvent(type="response.completed", response=response, sequence_number=0)


def searches(number, query):
    arguments = json.dumps({"query": query})
    return ResponseFunctionToolCall(
        type="function_call", call_id=f"c{number}", name="search", arguments=arguments
    )


def says(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return ResponseOutputMessage(
        id="m", type="message", role="assistant", status="completed", content=content
    )


def test_a_loop_on_a_model_of_ones_own_is_stopped(run, recorded):
    async def reply(number):
        return searches(number, "needle")

    model, (search, runs) = OwnModel(reply), tool()
    killed = killed_by(run, Agent("finder", model=model, tools=[function_tool(search)]), LOOP)
    assert (killed.finding.detector, model.requests, len(runs)) == ("repeat", 5, 5)
    assert [(one.llm_calls, one.tool_calls) for one in recorded()] == [(5, 5)]


def test_a_model_of_ones_own_is_counted_once_with_its_tokens(run, recorded):
    class Overriding(OwnModel):
        async def get_response(self, *args, **kwargs):
            return await super().get_response(*args, **kwargs)

    async def reply(number):
        return searches(number, str(number)) if number < 12 else says("Done.")

    agent = Agent("finder", model=Overriding(reply), tools=[function_tool(tool()[0])])
    assert run(agent, HEALTHY).final_output == "Done."
    (report,) = recorded()
    assert (report.verdict, report.llm_calls, report.tool_calls) == ("ok", 12, 11)
    assert (report.input_tokens, report.output_tokens) == (120, 36)


def test_an_order_cuts_off_a_model_of_ones_own(run, server, session_id):
    async def reply(_):
        await asyncio.to_thread(server.kill, session=session_id)
        await asyncio.sleep(FOR_EVER)

    loopstop.init(url=server.url)
    killed = killed_by(run, Agent("finder", model=OwnModel(reply)), LOOP, session=SQLiteSession(session_id))
    assert killed.order.match.session == session_id


def test_an_order_cuts_off_a_tool_that_is_not_a_function(run, server, session_id):
    async def reply(number):
        return ResponseCustomToolCall(type="custom_tool_call", call_id=f"c{number}", name="sql", input="go")

    async def query(_, text):
        await asyncio.to_thread(server.kill, session=session_id)
        await asyncio.sleep(FOR_EVER)

    loopstop.init(url=server.url)
    agent = Agent("finder", model=OwnModel(reply), tools=[CustomTool("sql", "Runs a query.", query)])
    assert killed_by(run, agent, LOOP, run_config={"group_id": session_id}).session_id == session_id


@pytest.mark.parametrize("options", [{}, {"input_filter": remove_all_tools}, {"nest_handoff_history": True}])
def test_two_agents_that_hand_work_back_and_forth_are_stopped(run, scripted, recorded, options):
    model = scripted(lambda request: call("escalate" if speaker(request) == "Front Desk" else "send_back"))
    desk, billing = agent_on(model, name="Front Desk"), agent_on(model, name="Billing")
    desk.handoffs = [handoff(billing, tool_name_override="escalate", **options)]
    billing.handoffs = [handoff(desk, tool_name_override="send_back", **options)]
    killed = killed_by(run, desk, "I want a refund.", max_turns=30)
    assert killed.reason.startswith("Billing and Front Desk passed the same work back and forth 3 times")
    assert [(one.llm_calls, one.handoffs, one.tool_calls) for one in recorded()] == [(6, 6, 0)]


def test_two_agents_that_take_turns_and_find_new_things_are_spared(run, scripted, recorded):
    def reply(request):
        if request.step == 24:
            return say("Done.")
        other = {"writer": "critic", "critic": "writer"}[speaker(request)]
        return call(f"transfer_to_{other}") if request.step % 2 else call("search", query=str(request.step))

    model = scripted(reply)
    writer, critic = (agent_on(model, tool()[0], name=name) for name in ("writer", "critic"))
    writer.handoffs, critic.handoffs = [critic], [writer]
    assert run(writer, HEALTHY).final_output == "Done."
    (report,) = recorded()
    assert (report.verdict, report.llm_calls, report.tool_calls, report.handoffs) == ("ok", 25, 12, 12)


def test_an_order_on_an_agent_holds_when_it_is_handed_the_work(run, scripted, server, session_id):
    server.kill(agent=session_id)
    loopstop.init(url=server.url)
    model = scripted([call("pass_on"), say("Done.")])
    barred = handoff(agent_on(model, name=session_id), tool_name_override="pass_on")
    assert killed_by(run, agent_on(model, handoffs=[barred]), HEALTHY).order.match.agent == session_id
    assert len(model.requests) == 1


@pytest.mark.parametrize("behaviour", ["run_llm_again", "stop_on_first_tool"])
def test_a_loop_in_an_agent_that_is_a_tool_stops_the_agent_above(run, scripted, behaviour):
    model = scripted(
        lambda r: call("ask", input=LOOP) if speaker(r) == "boss" else call("search", query="needle")
    )
    worker = agent_on(model, tool()[0]).as_tool("ask", "Asks.", max_turns=30)
    boss = agent_on(model, name="boss", tools=[worker], tool_use_behavior=behaviour)
    assert (killed_by(run, boss, HEALTHY).finding.detector, len(model.requests)) == ("repeat", 1 + 5)


def test_agents_that_work_side_by_side_as_tools_are_spared(run, scripted, recorded):
    def reply(request):
        if speaker(request) == "boss":
            batch = Reply(calls=[Call("ask", {"input": f"Check part {part}."}) for part in range(6)])
            return say("Done.") if request.step else batch
        return say(f"Did: {request.prompt}") if request.step else call("search", query="manual")

    model = scripted(reply)
    boss = agent_on(model, name="boss", tools=[agent_on(model, tool()[0]).as_tool("ask", "Asks.")])
    assert run(boss, HEALTHY).final_output == "Done."
    assert [(one.verdict, one.llm_calls, one.tool_calls) for one in recorded()] == [("ok", 14, 12)]


def test_a_kill_among_parallel_tools_ends_them_all_quietly(run, scripted, server, session_id):
    async def search(query: str) -> str:
        try:
            if query == "3":
                await asyncio.to_thread(server.kill, session=session_id)
            await asyncio.sleep(FOR_EVER)
        finally:
            ended.append(query)

    loopstop.init(url=server.url)
    model, ended = scripted([Reply(calls=[Call("search", {"query": query}) for query in "123"])]), []
    killed_by(run, agent_on(model, search), HEALTHY, session=SQLiteSession(session_id))
    assert sorted(ended) == ["1", "2", "3"]


def test_a_loop_in_a_guardrails_agent_stops_the_run(run, scripted):
    @input_guardrail
    async def vet(_, __, prompt):
        await whole(agent_on(model, tool()[0], name="vetter"), prompt)

    model = scripted(
        lambda r: (
            call("search", query="needle") if speaker(r) == "vetter" else Reply(text="Hi", seconds=FOR_EVER)
        )
    )
    assert killed_by(run, agent_on(model, input_guardrails=[vet]), HEALTHY).finding.detector == "repeat"


def test_a_loop_on_a_bare_client_in_a_guardrail_stops_the_run(run, scripted):
    @input_guardrail
    async def vet(_, __, prompt):
        await chat_async(model, tool()[0], LOOP)

    model = scripted(lambda r: call("search", query="needle") if r.prompt == LOOP else say("Hi"))
    assert killed_by(run, agent_on(model, input_guardrails=[vet]), HEALTHY).finding.detector == "repeat"


def test_a_guardrail_trips_as_it_would_without_loopstop(run, scripted):
    refuse = input_guardrail(lambda *_: GuardrailFunctionOutput(None, True))
    with pytest.raises(InputGuardrailTripwireTriggered):
        run(agent_on(scripted([Reply(text="Hi", seconds=FOR_EVER)]), input_guardrails=[refuse]), HEALTHY)


def test_a_policy_of_retrying_everything_does_not_retry_a_kill(run, scripted):
    model, retried = scripted([call("search", query="needle")]), []
    retry = ModelRetrySettings(max_retries=3, policy=lambda attempt: retried.append(attempt) or True)
    killed_by(run, agent_on(model, tool()[0], model_settings=ModelSettings(retry=retry, timeout=60)), LOOP)
    assert (len(model.requests), retried) == (5, [])


@pytest.mark.parametrize("nested", [False, True])
def test_a_call_that_waits_for_approval_counts_once(run, scripted, recorded, nested):
    def reply(request):
        if speaker(request) == "boss":
            return say("Done.") if request.step else call("ask", input=HEALTHY)
        return say("Done.") if request.step == 7 else call("search", query=str(request.step))

    model, (search, runs), session = scripted(reply), tool(), SQLiteSession("chat")
    agent = agent_on(model, tools=[function_tool(search, needs_approval=True)])
    agent = agent_on(model, name="boss", tools=[agent.as_tool("ask", "Asks.")]) if nested else agent
    result = run(agent, HEALTHY, session=session)
    while result.interruptions:
        state = result.to_state()
        state.approve(result.interruptions[0])
        result = run(agent, state, session=session)
    assert (result.final_output, len(runs)) == ("Done.", 7)
    assert [(one.verdict, one.runs, one.tool_calls) for one in recorded()] == [("ok", 1, 7 + nested)]


def test_after_a_kill_the_same_prompt_is_refused_and_a_new_one_goes_on(run, scripted):
    model = scripted(lambda request: call("search", query="needle") if request.prompt == LOOP else say("Hi."))
    agent, session = agent_on(model, tool()[0]), SQLiteSession("chat")
    assert [killed_by(run, agent, LOOP, session=session).session_id for _ in range(2)] == ["chat", "chat"]
    assert len(model.requests) == 5
    assert run(agent, "Say hello.", session=session).final_output == "Hi."


def test_a_chat_that_looks_up_the_same_thing_for_each_question_is_spared(run, scripted, recorded):
    answers = count()
    model = scripted(
        lambda r: say(f"Answer {next(answers)}.") if r.step % 2 else call("search", query="needle")
    )
    agent, session = agent_on(model, tool()[0]), SQLiteSession("chat")
    for topic in ("price", "colour", "weight", "maker", "warranty", "delivery", "returns"):
        run(agent, f"And the {topic}?", session=session)
    assert [(one.verdict, one.runs, one.tool_calls) for one in recorded()] == [("ok", 7, 7)]


def test_the_example_is_stopped():
    assert_example_is_stopped("openai_agents_agent.py")


def test_init_may_come_last_and_the_sdks_own_traces_go_on():
    program = """
import runpy, agents, loopstop
example = runpy.run_path("examples/openai_agents_agent.py")

class Kinds(agents.TracingProcessor):
    on_trace_start = on_trace_end = on_span_start = shutdown = force_flush = lambda *_: None
    def on_span_end(self, span):
        kinds.append(span.span_data.type)

kinds = []
agents.set_trace_processors([Kinds()])
agents.set_tracing_disabled(False)
loopstop.init()
try:
    agents.Runner.run_sync(example["researcher"], "Revenue?")
except loopstop.AgentKilled as killed:
    print(killed.finding.detector, kinds.count("function"), kinds.count("agent"))
"""
    assert run_program(program)[-1] == "repeat 5 1"


def test_a_package_of_ones_own_called_agents_is_left_alone(tmp_path):
    (tmp_path / "agents.py").write_text("class Model: ...\n")
    program = (
        "import loopstop; loopstop.init(); import agents; print('__init_subclass__' in vars(agents.Model))"
    )
    assert run_program(program, cwd=tmp_path) == ["False"]
