import asyncio
import logging
import time
from itertools import count

import boto3
import pytest
from pydantic import BaseModel
from strands import Agent, ToolContext, tool
from strands.agent.conversation_manager import SlidingWindowConversationManager
from strands.hooks import AfterModelCallEvent, AfterToolCallEvent, BeforeToolCallEvent
from strands.models import BedrockModel, Model
from strands.models.anthropic import AnthropicModel
from strands.models.openai import OpenAIModel
from strands.models.openai_responses import OpenAIResponsesModel
from strands.multiagent import GraphBuilder, Swarm
from strands.session import SnapshotSessionManager
from strands.storage import LocalFileStorage

import loopstop
from loopstop.testing import Call, Reply, call, say
from tests.frameworks import contract
from tests.frameworks.bedrock import events_of, serving_bedrock
from tests.frameworks.contract import Contract, killed_by, way
from tests.frameworks.programs import assert_example_is_stopped, run_program

NEEDLE = call("search", query="needle")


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


class Own(Model):
    """A provider that uses neither client. Its script is given the messages."""

    def __init__(self, script):
        self.script, self.requests = script, 0

    def get_config(self):
        return {"model_id": "own"}

    def update_config(self, **_):
        raise NotImplementedError

    async def structured_output(self, output_model, prompt, **_):
        self.requests += 1
        yield {"output": output_model(pages=3)}

    async def stream(self, messages, *_, **__):
        self.requests += 1
        assert self.requests < 60, "nothing stopped it"
        for event in events_of(self.script(messages), f"{id(self)}-{self.requests}"):
            yield event


class Count(BaseModel):
    pages: int


def in_turn(*replies):
    """For each prompt, these replies in order, and the last over and over."""

    def script(messages):
        since = next(i for i, one in enumerate(reversed(messages)) if is_prompt(one))
        return replies[min(since // 2, len(replies) - 1)]

    return Own(script)


def is_prompt(message):
    return message["role"] == "user" and any("text" in block for block in message["content"])


def pages(*numbers):
    return [*(call("search", query=str(number)) for number in numbers), say(f"Read {numbers}.")]


@pytest.fixture
def search():
    return contract.tool()[0]


@pytest.fixture
def _no_complaints(caplog):
    yield
    complaints = [one for one in caplog.get_records("call") if one.levelno >= logging.WARNING]
    assert [one.getMessage() for one in complaints if one.name != "loopstop"] == []


def bedrock(url):
    session = boto3.Session("scripted", "scripted", region_name="us-east-1")
    return BedrockModel(boto_session=session, endpoint_url=url, model_id="amazon.nova-pro-v1:0")


@pytest.mark.parametrize(("replies", "verdict"), [([NEEDLE] * 9, "kill"), (pages(1, 2, 3, 4), "ok")])
def test_bedrock_is_judged_and_its_tokens_are_counted(search, recorded, replies, verdict):
    serials = count()
    with serving_bedrock(lambda _: events_of(replies[serial := next(serials)], serial)) as url:
        agent = agent_on(bedrock(url), search)
        killed_by(agent, "Look.") if verdict == "kill" else agent("Look.")
    (report,) = recorded()
    assert (report.verdict, report.llm_calls, next(serials)) == (verdict, 5, 5)
    assert (report.tool_calls, report.input_tokens, report.output_tokens) == (
        4 + (verdict == "kill"),
        500,
        25,
    )


def test_a_kill_hangs_up_on_a_bedrock_reply_that_never_ends(server, session_id):
    def endless(_):
        yield {"messageStart": {"role": "assistant"}}
        server.kill(session=session_id)
        while True:
            yield {"contentBlockDelta": {"delta": {"text": "and "}}}
            time.sleep(0.02)

    loopstop.init(url=server.url)
    with serving_bedrock(endless) as url, loopstop.session(session_id):
        # The call waits for the thread that reads the reply.
        assert killed_by(agent_on(bedrock(url)), "Talk.").order


@pytest.mark.filterwarnings("ignore:The conversation_manager")
def test_a_loop_is_seen_through_a_window_that_keeps_little_history(search):
    window = SlidingWindowConversationManager(window_size=4, per_turn=True)
    model = Own(lambda _: NEEDLE)
    killed_by(agent_on(model, search, conversation_manager=window), "Look.")
    assert model.requests == 5


@pytest.mark.filterwarnings("ignore:Agent.structured_output")
def test_structured_output_is_traced_both_old_and_new(recorded):
    agent = agent_on(in_turn(call("Count", pages=3)))
    assert agent("Count.", structured_output_model=Count).structured_output == Count(pages=3)
    assert agent.structured_output(Count, "Count again.") == Count(pages=3)
    assert [(report.verdict, report.llm_calls) for report in recorded()] == [("ok", 2)]


def test_after_a_kill_the_same_prompt_is_refused_and_a_new_one_goes_on(search, recorded):
    agent = agent_on(model := in_turn(NEEDLE), search)
    killed_by(agent, "Look.")
    killed_by(agent, "Look.")
    assert model.requests == 5
    agent.model = in_turn(*pages(1))
    assert agent("Read page one instead.").stop_reason == "end_turn"
    assert [(report.runs, report.llm_calls) for report in recorded()] == [(2, 7)]


def test_an_agent_whose_messages_are_cleared_starts_a_new_session(search):
    agent = agent_on(in_turn(NEEDLE), search)
    first = killed_by(agent, "Look.")
    agent.messages.clear()
    assert killed_by(agent, "Look.").session_id != first.session_id
    assert agent.model.requests == 10


def test_the_session_manager_names_the_session_and_keeps_a_history_that_can_go_on(search, tmp_path):
    def restored(model):
        manager = SnapshotSessionManager("chat-7", storage=LocalFileStorage(str(tmp_path)))
        return agent_on(model, search, session_manager=manager)

    assert killed_by(restored(in_turn(NEEDLE)), "Look.").session_id == "chat-7"
    assert restored(in_turn(*pages(1)))("Read page one instead.").stop_reason == "end_turn"


def test_strangers_who_leave_the_session_unnamed_do_not_share_a_kill(search, tmp_path):
    def stranger(name, model):
        manager = SnapshotSessionManager(storage=LocalFileStorage(str(tmp_path / name)))
        return agent_on(model, search, session_manager=manager)

    killed_by(stranger("ann", in_turn(NEEDLE)), "Look.")
    assert stranger("bob", in_turn(*pages(1)))("Look.").stop_reason == "end_turn"


@pytest.mark.parametrize("asks", ["hook", "tool"])
def test_an_approval_pauses_as_ever_and_its_tool_counts_once(recorded, asks):
    @tool(context=True)
    def delete(path: str, tool_context: ToolContext) -> str:
        """Delete a file."""
        return tool_context.interrupt("sure") if asks == "tool" else "Deleted."

    agent = Agent(in_turn(call("delete", path="a"), say("Done.")), tools=[delete], callback_handler=None)
    if asks == "hook":
        agent.hooks.add_callback(BeforeToolCallEvent, lambda event: event.interrupt("sure"))
    (interrupt,) = agent("Delete it.").interrupts
    assert str(agent([{"interruptResponse": {"interruptId": interrupt.id, "response": "yes"}}])) == "Done.\n"
    assert [(one.verdict, one.runs, one.llm_calls, one.tool_calls) for one in recorded()] == [("ok", 1, 2, 1)]


@pytest.mark.parametrize("event", [AfterModelCallEvent, AfterToolCallEvent])
def test_a_hook_that_always_retries_cannot_outlast_a_kill(server, session_id, search, event):
    def retry(happened):
        retries.append(Contract().kill(server, session_id))
        happened.retry = True

    loopstop.init(url=server.url)
    agent, retries = agent_on(in_turn(NEEDLE), search), []
    agent.hooks.add_callback(event, retry)
    with loopstop.session(session_id):
        killed_by(agent, "Look.")
    assert (agent.model.requests, len(retries)) == (1, 1)


def test_a_tool_that_yields_and_one_that_fails_work_as_ever(recorded):
    async def report(topic: str):
        """Write a report."""
        yield "half"
        yield "whole"

    def fail(why: str) -> str:
        """Fail."""
        raise ValueError(why)

    async def events():
        return [event async for event in agent.stream_async("Write.")]

    both = Reply(calls=[Call("report", {"topic": "a"}), Call("fail", {"why": "no paper"})])
    agent = agent_on(in_turn(both, say("Done.")), report, fail)
    streamed = [
        one["tool_stream_event"]["data"] for one in asyncio.run(events()) if "tool_stream_event" in one
    ]
    assert streamed == ["half", "whole"]
    assert [block["toolResult"]["status"] for block in agent.messages[2]["content"]] == ["success", "error"]
    assert [one.tool_calls for one in recorded()] == [2]


@pytest.mark.parametrize("moves", [True, False])
def test_screenshots_are_told_apart_by_their_bytes(recorded, moves):
    def look(screen: int):
        """Take a screenshot."""
        image = {"format": "png", "source": {"bytes": bytes([255, agent.model.requests * moves])}}
        return {"status": "success", "content": [{"image": image}]}

    agent = agent_on(in_turn(*[call("look", screen=1)] * 7, say("Done.")), look)
    agent("Watch.") if moves else killed_by(agent, "Watch.")
    assert [report.verdict for report in recorded()] == ["ok" if moves else "kill"]


@pytest.mark.usefixtures("_no_complaints")
class TestTeams:
    def handing(self, name, to, message):
        model = Own(
            lambda messages: (
                call("handoff_to_agent", agent_name=to, message=message(model.requests))
                if is_prompt(messages[-1]) and message(model.requests)
                else say("Over to you.")
            )
        )
        return agent_on(model, name=name)

    def swarm(self, message):
        agents = [self.handing("billing", "support", message), self.handing("support", "billing", message)]
        return Swarm(agents, max_handoffs=999, max_iterations=999)

    def review(self, writer, reviewer, rounds, forgets=False):
        graph = GraphBuilder().reset_on_revisit(forgets).set_max_node_executions(rounds * 2)
        graph.add_node(agent_on(writer, name="writer"), "writer")
        graph.add_node(agent_on(reviewer, name="reviewer"), "reviewer")
        graph.add_edge("writer", "reviewer")
        graph.add_edge("reviewer", "writer")
        return graph.set_entry_point("writer").build()

    def test_a_swarm_that_passes_the_same_work_back_and_forth_is_stopped(self, recorded):
        killed = killed_by(self.swarm(lambda _: "This one is yours."), "Refund me.")
        assert killed.finding.message.startswith("billing and support passed the same work back and forth")
        (report,) = recorded()
        assert (report.tool_calls, report.handoffs <= 8) == (0, True)

    def test_a_swarm_whose_hand_offs_bring_news_is_spared(self, recorded):
        topics = ["the invoice", "a late parcel", "her address", "sales tax", "two vouchers", "the warranty"]
        swarm = self.swarm(lambda requests: requests < 12 and f"Please look into {topics[requests // 2]}.")
        assert swarm("Refund me.").status.value == "completed"
        assert [(report.verdict, report.handoffs) for report in recorded()] == [("ok", 12)]

    @pytest.mark.parametrize("forgets", [False, True])
    def test_a_graph_that_goes_round_with_nothing_new_is_stopped(self, forgets):
        writer, reviewer = in_turn(say("Here is the same draft.")), in_turn(say("It needs more work."))
        killed_by(self.review(writer, reviewer, 25, forgets), "Write.")
        assert writer.requests <= 7

    def test_a_graph_whose_drafts_change_is_spared(self, recorded):
        words = iter(["owls", "rivers", "glass", "winter", "trains", "salt", "maps", "bells"])
        writer = Own(lambda _: say(f"A poem on {next(words)}."))
        self.review(writer, in_turn(say("It needs more work.")), 8)("Write.")
        assert [(report.verdict, report.llm_calls) for report in recorded()] == [("ok", 16)]

    def test_nodes_that_each_read_the_same_page_are_spared(self, search, recorded):
        graph = GraphBuilder().set_max_node_executions(99)
        for number in range(8):
            graph.add_node(agent_on(in_turn(*pages(1)), search), f"reader-{number}")
        assert graph.build()("Read.").completed_nodes == 8
        assert [(one.verdict, one.runs, one.tool_calls) for one in recorded()] == [("ok", 1, 8)]

    def test_a_node_that_loops_ends_the_graph_and_cuts_off_the_others(self, search):
        async def wait(reason: str) -> str:
            """Wait."""
            await asyncio.sleep(contract.FOR_EVER)

        graph = GraphBuilder().set_max_node_executions(99)
        graph.add_node(agent_on(in_turn(call("wait", reason="none")), wait), "waiter")
        graph.add_node(agent_on(in_turn(NEEDLE), search), "looper")
        assert killed_by(graph.build(), "Look.").finding.detector == "repeat"

    def test_an_agent_as_a_tool_that_loops_stops_its_caller(self, search, recorded):
        helper = agent_on(in_turn(NEEDLE), search, name="helper")
        lead = Agent(in_turn(call("helper", input="Look.")), tools=[helper.as_tool()], callback_handler=None)
        killed_by(lead, "Ask the helper.")
        assert (lead.model.requests, helper.model.requests, len(recorded())) == (1, 5, 1)


def test_the_example_is_stopped():
    assert_example_is_stopped("strands_agent.py")


def test_init_may_come_last_and_strands_own_spans_go_on():
    program = """
import runpy, loopstop
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
researcher = runpy.run_path("examples/strands_agent.py")["researcher"]
loopstop.init()
try:
    researcher("Revenue?")
except loopstop.AgentKilled as killed:
    spans = exporter.get_finished_spans()
    print(killed.finding.after_llm_calls, killed.finding.after_tool_calls)
    print(*{span.instrumentation_scope.name for span in spans})
    print(*(sum(span.name.startswith(kind) for span in spans) for kind in ("invoke_agent", "execute_tool")))
"""
    assert run_program(program)[-3:] == ["5 5", "strands.telemetry.tracer", "1 5"]
