import asyncio
import json
from collections.abc import Callable

import pytest
from crewai import LLM, Agent, BaseLLM, Crew, PlanningConfig, Process, Task
from crewai.events.event_context import get_current_parent_id
from crewai.flow import Flow, listen, router, start
from crewai.tools import tool
from openinference.instrumentation.crewai import CrewAIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import loopstop
from loopstop.testing import call, say
from tests.frameworks import contract
from tests.frameworks.contract import HEALTHY, LOOP, Contract, killed_by, way
from tests.frameworks.programs import assert_example_is_stopped, run_program

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:crewai")

NEEDLE = call("search", query="needle")
THOUGHTS = ["I will look.", "Once more.", "Perhaps now.", "Odd.", "It must be there.", "Patience.", "Hm."]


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
    [
        way(kicked_off),
        way(streamed, streams=True),
        way(awaited, in_thread=True),
        way(agent_alone_on_anthropic),
    ],
)
class TestCrewAI(Contract):
    def test_the_same_call_many_times_in_one_reply_is_no_loop(self, way, scripted, recorded):
        """CrewAI's own guard takes five such calls for a loop, and demands the answer at once."""
        model, (search, runs) = (
            scripted([self.asks_for(*["needle"] * 6, "other"), say("Done.")]),
            contract.tool(),
        )
        assert way.run(model, search, HEALTHY) == "Done."
        assert [(one.verdict, one.llm_calls, one.tool_calls) for one in recorded()] == [("ok", 2, len(runs))]


class Own(BaseLLM):
    """A provider that uses neither client. Its script is given the request's number and its text."""

    script: Callable
    native: bool = True
    requests: list

    def supports_function_calling(self):
        return self.native

    def call(self, messages, *_, **__):
        self.requests.append(str(messages))
        assert len(self.requests) < 60, "nothing stopped it"
        reply = self.script(len(self.requests) - 1, str(messages))
        self._track_token_usage_internal({"prompt_tokens": 100, "completion_tokens": 5})
        if not reply.calls:
            return reply.text if self.native else f"Thought: I know.\nFinal Answer: {reply.text}"
        if self.native:
            return [
                {
                    "toolUseId": f"use-{id(self)}-{len(self.requests)}-{i}",
                    "name": one.name,
                    "input": one.arguments,
                }
                for i, one in enumerate(reply.calls)
            ]
        (asked,) = reply.calls
        thought = THOUGHTS[len(self.requests) % len(THOUGHTS)]
        return f"Thought: {thought}\nAction: {asked.name}\nAction Input: {json.dumps(asked.arguments)}"


def own(script, **options):
    return Own(model="own", script=script, requests=[], **options)


def in_turn(*replies, **options):
    return own(lambda number, _: replies[min(number, len(replies) - 1)], **options)


def pages(*numbers):
    return [*(call("search", query=str(number)) for number in numbers), say("Done.")]


def by_task(number, text):
    return NEEDLE if LOOP in text else say("Done.")


@pytest.fixture
def search():
    return contract.tool()[0]


@pytest.fixture(autouse=True)
def _crewais_events_stay_in_order(capsys):
    yield
    assert get_current_parent_id() is None
    assert "CrewAIEventsBus" not in capsys.readouterr().out


@pytest.mark.parametrize("native", [True, False], ids=["native", "text"])
class TestAnotherProvider:
    def test_a_loop_is_stopped(self, search, native):
        llm = in_turn(NEEDLE, native=native)
        killed = killed_by(crew_of(agent_on(llm, search), LOOP).kickoff)
        assert killed.finding.message == "search ran 5 times with the same arguments and result"
        # In text, CrewAI answers every repeat with a complaint, which differs from the first result.
        assert len(llm.requests) == (5 if native else 6)

    def test_a_loop_of_two_calls_that_crewais_guard_and_cache_let_by_is_stopped(self, search, native):
        llm = own(lambda number, _: call("search", query="ab"[number % 2]), native=native)
        killed_by(crew_of(agent_on(llm, search), LOOP, cache=True).kickoff)
        assert len(llm.requests) <= 12

    def test_healthy_work_is_spared_and_counted(self, search, recorded, native):
        llm = in_turn(*pages(*range(12)), native=native)
        assert crew_of(agent_on(llm, search), HEALTHY).kickoff().raw == "Done."
        (report,) = recorded()
        assert (report.verdict, report.runs, report.llm_calls, report.tool_calls) == ("ok", 1, 13, 12)
        assert (report.input_tokens, report.output_tokens) == (1300, 65)

    def test_polling_that_brings_news_is_spared(self, recorded, native):
        news = iter(["queued", "cloning", "building", "testing", "packing", "signing", "shipping", "live"])
        search, _ = contract.tool(lambda _: next(news))
        llm = in_turn(*pages(*["build", "deploy"] * 4), native=native)
        assert crew_of(agent_on(llm, search), HEALTHY).kickoff().raw == "Done."
        assert [report.verdict for report in recorded()] == ["ok"]


@pytest.mark.parametrize("how", ["streams", "is_throttled"])
def test_another_provider_makes_no_further_step_after_a_kill(server, session_id, how):
    class Stubborn(BaseLLM):
        def call(self, messages, *_, **__):
            while True:
                steps.append(Contract().kill(server, session_id))
                if how == "is_throttled":
                    raise RuntimeError("Too many requests.")
                self._emit_stream_chunk_event("and ")

    loopstop.init(url=server.url)
    steps = []
    with loopstop.session(session_id):
        killed_by(agent_on(Stubborn(model="own")).kickoff, "Talk.")
    assert len(steps) == 1


def test_a_models_own_awaited_call_is_traced(recorded):
    class Awaited(Own):
        async def acall(self, messages):
            return self.call(messages)

    llm = Awaited(model="own", script=by_task, requests=[])
    assert asyncio.run(llm.acall("Hello.")) == "Done."
    assert [(report.llm_calls, report.input_tokens) for report in recorded()] == [(1, 100)]


def test_after_a_kill_the_same_inputs_are_refused_and_new_ones_go_on(search, recorded):
    agent = agent_on(own(by_task), search, max_execution_time=600)
    crew = crew_of(agent, "{job}")
    with loopstop.session():
        killed_by(crew.kickoff, {"job": LOOP})
        killed_by(crew.kickoff, {"job": LOOP})
        assert crew.kickoff({"job": HEALTHY}).raw == "Done."
    assert [(report.runs, report.llm_calls) for report in recorded()] == [(2, 6)]
    assert agent._times_executed == 0, "a kill used up the agent's retries"


def test_each_input_of_a_batch_is_a_session(search, recorded):
    crew = crew_of(agent_on(own(by_task), search), "{job}")
    killed_by(crew.kickoff_for_each, [{"job": HEALTHY}] * 6 + [{"job": LOOP}])
    assert sorted(report.verdict for report in recorded()) == ["kill", *["ok"] * 6]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kickoff", ["kickoff_async", "akickoff"])
def test_an_awaited_crew_raises_the_kill_in_the_session_that_made_it(search, kickoff, streams):
    async def work():
        with loopstop.session("request-1"):
            output = await getattr(
                crew_of(agent_on(in_turn(NEEDLE), search), LOOP, stream=streams), kickoff
            )()
        return [chunk async for chunk in output]

    assert killed_by(asyncio.run, work()).session_id == "request-1"


def test_an_agent_kicked_off_in_an_event_loop_is_one_session(search, recorded):
    async def work():
        await agent_on(in_turn(NEEDLE), search).kickoff(LOOP)

    killed_by(asyncio.run, work())
    assert [report.llm_calls for report in recorded()] == [5]


def test_a_planning_agents_steps_are_stopped(search):
    plan = {"plan": "Look.", "steps": [{"step_number": 1, "description": LOOP}], "ready": True}
    llm = in_turn(say(json.dumps(plan)), NEEDLE)
    killed = killed_by(agent_on(llm, search, planning_config=PlanningConfig()).kickoff, LOOP)
    assert (killed.finding.detector, killed.finding.after_tool_calls) == ("repeat", 5)


def test_the_hosts_instrumentor_keeps_its_spans_and_doubles_nothing(search, recorded):
    instrumentor = CrewAIInstrumentor()
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentor.instrument(tracer_provider=provider)
    try:
        killed_by(crew_of(agent_on(in_turn(NEEDLE), search), LOOP).kickoff)
    finally:
        instrumentor.uninstrument()
    kinds = [span.attributes.get("openinference.span.kind") for span in exporter.get_finished_spans()]
    assert kinds == [*["TOOL"] * 5, "AGENT", "CHAIN"]
    assert [(report.llm_calls, report.tool_calls) for report in recorded()] == [(5, 5)]


class TestTeams:
    def side_by_side(self, llms, search, **options):
        agents = [agent_on(llm, search, role=f"Reader {number}") for number, llm in enumerate(llms)]
        tasks = [task_for(agent, HEALTHY, async_execution=True, **options) for agent in agents[:-1]]
        return Crew(agents=agents, tasks=[*tasks, task_for(agents[-1], "Sum up.")])

    def managed(self, manager, worker):
        task = Task(description="Get it done.", expected_output="An answer.")
        return Crew(agents=[worker], tasks=[task], process=Process.hierarchical, manager_llm=manager)

    def delegation(self, task):
        return call("delegate_work_to_coworker", task=task, context="None.", coworker="Researcher")

    def test_tasks_that_each_read_the_same_page_are_spared(self, search, recorded):
        assert self.side_by_side([in_turn(*pages(1)) for _ in range(8)], search).kickoff().raw == "Done."
        assert [(one.verdict, one.runs, one.tool_calls) for one in recorded()] == [("ok", 1, 8)]

    def test_one_agent_that_reads_the_same_page_for_each_of_its_tasks_is_spared(self, search, recorded):
        agent = agent_on(own(lambda number, _: pages(1)[number % 2]), search)
        Crew(agents=[agent], tasks=[task_for(agent, f"Check rule {rule}.") for rule in "abcdefgh"]).kickoff()
        assert [(one.verdict, one.tool_calls) for one in recorded()] == [("ok", 8)]

    def test_a_task_that_loops_in_the_background_ends_the_crew(self, search):
        last = in_turn(say("Done."))
        killed_by(self.side_by_side([in_turn(NEEDLE), in_turn(*pages(1)), last], search).kickoff)
        assert last.requests == []

    def test_a_kill_in_a_background_tasks_guardrail_does_not_hang_the_crew(self, server, session_id, search):
        def check(output):
            Contract().kill(server, session_id)
            return True, in_turn(say("Fine.")).call("Is it fine?")

        loopstop.init(url=server.url)
        with loopstop.session(session_id):
            crew = self.side_by_side([in_turn(say("Done."))] * 2, search, guardrail=check)
            assert killed_by(crew.kickoff).order

    def test_a_coworker_that_loops_stops_its_manager(self, search, recorded):
        manager = in_turn(self.delegation(LOOP))
        killed_by(self.managed(manager, agent_on(in_turn(NEEDLE), search)).kickoff)
        assert [report.llm_calls for report in recorded()] == [1 + 5]

    def test_a_manager_that_delegates_the_same_task_for_ever_is_stopped(self):
        manager = in_turn(self.delegation("Find the report."))
        killed_by(self.managed(manager, agent_on(in_turn(say("I cannot.")))).kickoff)
        assert len(manager.requests) == 5

    def test_a_manager_that_hands_out_different_tasks_is_spared(self, search, recorded):
        jobs = ["Count the stock.", "Call the bank.", "Book a van.", "Print labels.", "Lock up.", "Pay Ann."]
        manager = in_turn(*map(self.delegation, jobs), say("All done."))
        worker = agent_on(own(lambda number, _: pages(1)[number % 2]), search)
        assert self.managed(manager, worker).kickoff().raw == "All done."
        assert [(report.verdict, report.llm_calls) for report in recorded()] == [("ok", 7 + 12)]

    @pytest.mark.parametrize("streams", [False, True])
    def test_a_flow_that_swallows_a_kill_still_ends_in_it(self, search, recorded, streams):
        class Research(Flow):
            @start()
            def look(self):
                try:
                    crew_of(agent_on(in_turn(NEEDLE), search), LOOP).kickoff()
                except Exception:
                    return "Nothing."

            @listen(look)
            def write(self):
                return writer.call("Write it up.")

        writer, flow = in_turn(say("Done.")), Research(stream=streams)
        assert killed_by(lambda: list(flow.kickoff({"id": "order-7"}))).session_id == "order-7"
        assert (writer.requests, len(recorded())) == ([], 1)

    def rounds(self, llm, search, prompts):
        class Rounds(Flow):
            @start("again")
            def work(self):
                return crew_of(agent_on(llm, search), prompts.pop()).kickoff().raw

            @router(work)
            def check(self):
                return "again" if prompts else "done"

        return Rounds()

    def test_a_flow_that_goes_round_with_nothing_new_is_stopped(self, search):
        llm = own(lambda number, _: pages(1)[number % 2])
        killed_by(self.rounds(llm, search, ["Try it."] * 20).kickoff)
        assert len(llm.requests) <= 12

    def test_a_flow_that_goes_round_with_a_new_job_each_time_is_spared(self, search, recorded):
        llm = own(lambda number, _: pages(1)[number % 2])
        self.rounds(llm, search, [f"Check order {number}." for number in range(9)]).kickoff()
        assert [(report.verdict, report.llm_calls) for report in recorded()] == [("ok", 18)]

    def test_each_turn_of_a_conversational_flow_is_a_run(self, search, recorded):
        class Chat(Flow):
            conversational = True

            def route_turn(self, context):
                return "ask"

            @listen("ask")
            def answer(self):
                return agent_on(own(by_task), search).kickoff(self.state.current_user_message).raw

        flow = Chat()
        killed_by(lambda: flow.handle_turn(LOOP, session_id="chat-7"))
        assert flow.handle_turn(HEALTHY, session_id="chat-7") == "Done."
        assert [(report.session_id, report.runs) for report in recorded()] == [("chat-7", 2)]


def test_the_example_is_stopped():
    assert_example_is_stopped("crewai_agent.py")


def test_init_may_come_last_and_crewais_listeners_hear_of_the_failure():
    program = """
import logging, runpy, loopstop
from crewai.events import CrewKickoffFailedEvent, TaskFailedEvent, crewai_event_bus

logging.getLogger("loopstop").disabled = True  # CrewAI sets up a format of its own.
heard = []
for kind in (CrewKickoffFailedEvent, TaskFailedEvent):
    crewai_event_bus.on(kind)(lambda _, event: heard.append(event.type))
crew = runpy.run_path("examples/crewai_agent.py")["crew"]
loopstop.init()
try:
    crew.kickoff({"question": "Revenue?"})
except loopstop.AgentKilled as killed:
    crewai_event_bus.flush()
    print(killed.finding.after_llm_calls, *sorted(heard))
"""
    assert run_program(program)[-1] == "5 crew_kickoff_failed task_failed"
