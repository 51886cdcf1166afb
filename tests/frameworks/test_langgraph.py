"""Graphs: their threads, cycles, fan-outs and teams."""

import asyncio
import operator
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool as as_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

import loopstop
from loopstop.testing import call, say
from tests.frameworks.contract import FOR_EVER, tool
from tests.frameworks.langchain_parts import Local, asking, calls, chat, needle, on_thread, three_pages
from tests.processes import eventually

LAPS = 12


class Notes(TypedDict):
    notes: Annotated[list, operator.add]


def cycle(*nodes):
    """Goes through these in turn, for many laps. Each is given the notes so far, and gives one more."""
    graph = StateGraph(Notes)
    names = [f"node_{number}" for number in range(len(nodes))]
    graph.add_sequence(
        [
            (name, lambda state, node=node: {"notes": [node(state["notes"])]})
            for name, node in zip(names, nodes, strict=True)
        ]
    )
    graph.add_edge(START, names[0])
    graph.add_conditional_edges(names[-1], lambda s: names[0] if len(s["notes"]) < LAPS * len(nodes) else END)
    return graph.compile().invoke({"notes": []})["notes"]


def answer_of(agent, prompt, config=None):
    return agent.invoke(asking(prompt), config)["messages"][-1].text


def order(server, **match):
    placed = server.kill(**match)
    eventually(lambda: server.acknowledged(placed, "received"))
    return placed


def unanswered(messages):
    asked = {call["id"] for message in messages for call in getattr(message, "tool_calls", ())}
    return asked - {message.tool_call_id for message in messages if message.type == "tool"}


class TestThreads:
    def test_a_new_prompt_goes_on_after_a_kill_and_the_same_one_does_not(self, scripted, recorded):
        model = scripted(
            lambda request: say("Hello.") if request.prompt == "Hi." else call("search", query="needle")
        )
        agent = create_agent(chat(model), [tool()[0]], checkpointer=InMemorySaver())
        for _ in range(2):
            with pytest.raises(loopstop.AgentKilled) as caught:
                answer_of(agent, "Find the needle.", on_thread(7))
            assert (caught.value.session_id, len(model.requests)) == ("7", 5)
        assert answer_of(agent, "Hi.", on_thread(7)) == "Hello."
        assert not unanswered(agent.get_state(on_thread(7)).values["messages"])
        (report,) = recorded()
        assert (report.session_id, report.runs, report.llm_calls, report.tool_calls) == ("7", 2, 6, 5)

    def test_an_order_stops_one_thread_until_it_is_released(self, server, session_id):
        placed = server.kill(session=session_id)
        loopstop.init(url=server.url)
        model = Local(script=lambda _: "Hello.")
        agent = create_agent(model, checkpointer=InMemorySaver())
        with pytest.raises(loopstop.AgentKilled):
            answer_of(agent.with_config(on_thread(session_id)), "Hi.")
        assert model.requests == []
        assert answer_of(agent, "Hi.", on_thread("another")) == "Hello."
        server.release(placed)

        def answer():
            with suppress(loopstop.AgentKilled):
                return answer_of(agent, "Hi.", on_thread(session_id))

        assert eventually(answer) == "Hello."

    def test_a_call_that_is_cut_off_still_gets_a_result_in_the_checkpoint(self, server, session_id):
        async def search(query: str) -> str:
            """Search the archive."""
            await asyncio.to_thread(server.kill, session=session_id)
            await asyncio.sleep(FOR_EVER)

        loopstop.init(url=server.url)
        agent = create_agent(Local(script=needle), [search], checkpointer=InMemorySaver())
        with pytest.raises(loopstop.AgentKilled):
            asyncio.run(agent.ainvoke(asking("Find the needle."), on_thread(session_id)))
        messages = agent.get_state(on_thread(session_id)).values["messages"]
        assert not unanswered(messages)
        assert messages[-1].text.startswith("Loopstop stopped this agent")

    def test_an_order_stops_a_graph_that_calls_no_model(self, server, session_id):
        loopstop.init(url=server.url)
        ran = []
        with pytest.raises(loopstop.AgentKilled), loopstop.session(session_id):
            cycle(lambda _: order(server, session=session_id), ran.append)
        assert ran == []

    def test_many_turns_with_the_same_call_and_answer_are_spared(self, recorded):
        model = Local(script=lambda messages: "Nothing." if messages[-1].type == "tool" else needle(messages))
        agent = create_agent(model, [tool()[0]], checkpointer=InMemorySaver())
        for turn in range(LAPS):
            assert answer_of(agent, f"And in room {turn}?", on_thread("chat")) == "Nothing."
        (report,) = recorded()
        assert (report.verdict, report.runs, report.llm_calls, report.tool_calls) == (
            "ok",
            LAPS,
            2 * LAPS,
            LAPS,
        )

    @pytest.mark.parametrize("asked_by", ["middleware", "tool"])
    def test_a_call_that_waits_for_approval_counts_once(self, asked_by, recorded):
        plain, runs = tool()

        def search(query: str) -> str:
            """Search the archive."""
            if asked_by == "tool":
                interrupt("May I?")
            return plain(query)

        middleware = [HumanInTheLoopMiddleware({"search": True})] if asked_by == "middleware" else []
        agent = create_agent(
            Local(script=three_pages), [search], middleware=middleware, checkpointer=InMemorySaver()
        )
        state = agent.invoke(asking("Read three pages."), on_thread("t"))
        for approved in range(3):
            assert (len(state["__interrupt__"]), len(runs)) == (1, approved)
            state = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), on_thread("t"))
        assert state["messages"][-1].text == "Done."
        (report,) = recorded()
        assert (report.verdict, report.runs, report.llm_calls, report.tool_calls) == ("ok", 1, 4, 3)


def test_input_that_cannot_be_read_does_no_harm():
    endless = []
    endless.append(endless)
    graph = StateGraph(Notes).add_node("count", lambda state: {"notes": [len(state["notes"])]})
    graph = graph.add_edge(START, "count").compile()
    assert graph.invoke({"notes": [endless, object(), "\ud800"]})["notes"][-1] == 3


def counting(notes):
    return f"Find the needle. This is attempt {len(notes)}."


def growing(notes):
    return "\n".join(["Find the needle. Notes:", *notes])


class TestCycles:
    @pytest.mark.parametrize("rows", [["Great", "Thanks", "Love it"], ["Great"]], ids=["duplicates", "votes"])
    def test_a_question_that_only_comes_up_again_is_spared(self, rows, recorded):
        model = Local(script=lambda _: "positive")
        cycle(lambda notes: model.invoke(f"Is it positive? {rows[len(notes) % len(rows)]}").text)
        assert [(one.verdict, one.llm_calls) for one in recorded()] == [("ok", LAPS)]

    def test_a_writer_and_a_critic_who_never_agree_are_stopped(self):
        writer, critic = Local(script=lambda _: "Roses are red."), Local(script=lambda _: "Make it shorter.")
        with pytest.raises(loopstop.AgentKilled, match="same reply"):
            cycle(
                lambda notes: writer.invoke(f"Write a poem. {''.join(notes[-1:])}").text,
                lambda notes: critic.invoke(f"Judge this: {notes[-1]}").text,
            )

    @pytest.mark.parametrize(
        ("prompt", "laps", "repeated"),
        [
            (lambda _: "Find the needle.", 5, "tool"),
            *((counting, 5, repeated) for repeated in ("tool", "reply")),
            *((growing, 6, repeated) for repeated in ("tool", "reply")),
        ],
    )
    def test_a_cycle_that_builds_its_prompt_afresh_is_stopped(
        self, prompt, laps, repeated, scripted, recorded
    ):
        model = scripted(lambda _: call("search", query="needle") if repeated == "tool" else say("Not sure."))
        search, llm = as_tool(tool()[0]), chat(model)

        def lap(notes):
            reply = llm.invoke(prompt(notes))
            return search.invoke(reply.tool_calls[0]).text if reply.tool_calls else reply.text

        with pytest.raises(loopstop.AgentKilled) as caught:
            cycle(lap)
        assert (caught.value.finding.detector, len(model.requests)) == ("repeat", laps)
        assert [report.findings for report in recorded()] == [[caught.value.finding]]

    def test_a_cycle_in_which_no_model_asks_for_the_tool_is_stopped(self):
        (search, runs), model = tool(), Local(script=lambda _: "Look again.")
        with pytest.raises(loopstop.AgentKilled):
            cycle(lambda _: model.invoke("What now?").text, lambda _: as_tool(search).invoke("needle"))
        assert len(runs) == 5

    def test_a_cycle_that_starts_an_agent_on_the_same_task_is_stopped(self):
        model = Local(script=lambda messages: "Nothing." if messages[-1].type == "tool" else needle(messages))
        search, runs = tool()
        with pytest.raises(loopstop.AgentKilled):
            cycle(lambda _: answer_of(create_agent(model, [search]), "Find the needle."))
        assert len(runs) <= 7

    def test_the_same_check_after_new_work_in_another_node_is_spared(self, recorded):
        search = as_tool(tool()[0])
        cycle(lambda notes: search.invoke(str(len(notes))), lambda _: search.invoke("needle"))
        assert [(one.verdict, one.tool_calls) for one in recorded()] == [("ok", 2 * LAPS)]

    @pytest.mark.parametrize("role", ["user", "system"])
    def test_the_same_verdict_and_call_for_each_of_many_items_is_spared(self, role, recorded):
        model, search = Local(script=lambda _: "Spam."), as_tool(tool()[0])
        cycle(
            lambda notes: model.invoke([(role, f"Letter {len(notes)}"), ("user", "Is it spam?")]).text,
            lambda _: search.invoke("needle"),
        )
        assert [(one.verdict, one.llm_calls) for one in recorded()] == [("ok", LAPS)]

    def test_a_router_that_keeps_choosing_a_worker_who_gets_on_is_spared(self, recorded):
        router = Local(script=lambda _: "writer")
        writer = create_agent(Local(script=lambda messages: f"Chapter {len(messages)}."), name="writer")

        def history(notes):
            return [("user", "Write a book."), *(AIMessage(note) for note in notes if note != "writer")]

        cycle(
            lambda notes: router.invoke(history(notes)).text,
            lambda notes: writer.invoke({"messages": history(notes)})["messages"][-1].text,
        )
        assert [(one.verdict, one.llm_calls) for one in recorded()] == [("ok", 2 * LAPS)]

    def test_one_question_sampled_many_times_within_a_node_is_spared(self, recorded):
        model = Local(script=lambda _: "Yes.")
        graph = StateGraph(Notes).add_node(
            "vote", lambda _: {"notes": [model.invoke("Is it?") for _ in range(LAPS)]}
        )
        graph.add_edge(START, "vote").compile().invoke({"notes": []})
        assert [(one.verdict, one.llm_calls) for one in recorded()] == [("ok", LAPS)]


class TestFanOut:
    def sent(self, work, **config):
        graph = StateGraph(Notes).add_node("work", lambda _: {"notes": [work()]})
        graph.add_conditional_edges(START, lambda _: [Send("work", {"notes": []}) for _ in range(LAPS)])
        return graph.compile().invoke({"notes": []}, config)["notes"]

    @pytest.mark.parametrize("at_once", [1, LAPS])
    def test_branches_that_make_the_same_calls_are_spared(self, at_once, recorded):
        search, model = as_tool(tool()[0]), Local(script=lambda _: "Yes.")
        reader = create_agent(Local(script=three_pages), [search])

        def work():
            return (
                search.invoke("needle"),
                model.invoke("Is it?").text,
                answer_of(reader, "Read three pages."),
            )

        assert self.sent(work, max_concurrency=at_once) == [("No results.", "Yes.", "Done.")] * LAPS
        assert [(one.verdict, one.llm_calls, one.tool_calls) for one in recorded()] == [
            ("ok", 5 * LAPS, 4 * LAPS)
        ]

    def test_a_branch_that_loops_stops_them_all(self):
        search, runs = tool()
        agent = create_agent(Local(script=needle), [search])
        with pytest.raises(loopstop.AgentKilled):
            self.sent(lambda: answer_of(agent, "Find the needle."), max_concurrency=1)
        assert len(runs) == 5

    def test_tasks_that_make_the_same_call_are_spared(self, recorded):
        search = as_tool(tool()[0])
        look = task(name="look")(lambda: search.invoke("needle"))

        @entrypoint()
        def workflow(times):
            return [future.result() for future in [look() for _ in range(times)]]

        assert workflow.invoke(LAPS) == ["No results."] * LAPS
        assert [(one.verdict, one.tool_calls) for one in recorded()] == [("ok", LAPS)]

    def test_a_loop_of_tasks_is_stopped(self):
        model, (search, runs) = Local(script=needle), tool()
        think = task(name="think")(lambda messages: model.invoke(messages))
        act = task(name="act")(lambda asked: as_tool(search).invoke(asked))

        @entrypoint(checkpointer=InMemorySaver())
        def workflow(prompt):
            messages = [("user", prompt)]
            while True:
                reply = think(messages).result()
                messages = [*messages, reply, act(reply.tool_calls[0]).result()]

        with pytest.raises(loopstop.AgentKilled) as caught:
            workflow.invoke("Find the needle.", on_thread("t"))
        assert (caught.value.session_id, len(model.requests), len(runs)) == ("t", 5, 5)


class TestTeams:
    def swarm(self, script, tool_name, named):
        """Two agents, each with a tool that hands over to the other."""

        def agent(own, other):
            @as_tool(tool_name.format(other))
            def hand_off(runtime: ToolRuntime) -> Command:
                """Let a colleague take over."""
                done = ToolMessage(f"Over to {other}.", tool_call_id=runtime.tool_call_id)
                update = {"messages": [*runtime.state["messages"], done]}
                return Command(goto=other, graph=Command.PARENT, update=update)

            model = Local(script=lambda messages: script(messages, hand_off.name))
            return create_agent(model, [hand_off, tool()[0]], name=own.title() if named else None)

        graph = StateGraph(MessagesState).add_edge(START, "sales")
        graph.add_node("sales", agent("sales", "support")).add_node("support", agent("support", "sales"))
        return graph.compile()

    @pytest.mark.parametrize(
        ("tool_name", "named", "agents"),
        [("transfer_to_{}", False, "sales and support"), ("ask_{}", True, "Sales and Support")],
    )
    def test_two_agents_that_hand_off_back_and_forth_are_stopped(self, tool_name, named, agents, recorded):
        team = self.swarm(lambda _, hand_off: calls(hand_off), tool_name, named)
        with pytest.raises(loopstop.AgentKilled, match=f"{agents} passed the same work back and forth"):
            answer_of(team, "I want a refund.")
        (report,) = recorded()
        assert (report.verdict, report.tool_calls) == ("kill", 0)
        assert report.handoffs == report.llm_calls <= 8

    def test_agents_that_each_get_on_between_hand_offs_are_spared(self, recorded):
        def script(messages, hand_off):
            if len(messages) > 4 * LAPS:
                return "Done."
            return calls(hand_off) if len(messages) % 4 == 3 else calls("search", query=str(len(messages)))

        assert answer_of(self.swarm(script, "transfer_to_{}", named=False), "Read it all.") == "Done."
        (report,) = recorded()
        assert (report.verdict, report.handoffs, report.tool_calls) == ("ok", LAPS, LAPS)

    @pytest.mark.parametrize("name", [None, "helpdesk"])
    def test_plain_nodes_that_hand_off_back_and_forth_are_stopped(self, name):
        def node(other):
            model = Local(script=lambda _: calls(f"transfer_to_{other}"))

            def speak(state):
                reply = model.invoke(state["messages"])
                done = ToolMessage("Transferred.", tool_call_id=reply.tool_calls[0]["id"])
                return Command(goto=other, update={"messages": [reply, done]})

            return speak

        graph = StateGraph(MessagesState).add_edge(START, "sales")
        graph.add_node("sales", node("support")).add_node("support", node("sales"))
        with pytest.raises(loopstop.AgentKilled, match="sales and support passed the same work"):
            answer_of(graph.compile(name=name), "I want a refund.")
