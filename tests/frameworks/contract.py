"""What must hold for every framework, in every way of calling it.

A way is a function `(model, search, prompt)`, plain or async. It builds an agent on the scripted model,
with the one tool `search(query: str)` and no step limit of its own, runs it, and returns its answer.
"""

import asyncio
import contextvars
import inspect
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import requests
from fastapi import FastAPI
from fastapi.responses import JSONResponse

import loopstop
from loopstop.testing import Call, Reply, call, say
from tests.processes import eventually, serving

LOOP, HEALTHY, LONG = "Find the needle.", "Read three pages.", "Read every page."
# Far past any test's own time limit, so that only a cut ends the wait.
FOR_EVER = 3600


@dataclass(frozen=True)
class Way:
    ask: object
    # Whether the model's reply is streamed or awaited, and whether the tool is awaited.
    cuts_model: bool
    cuts_tool: bool

    @property
    def is_async(self):
        return inspect.iscoroutinefunction(self.ask)

    def run(self, model, search, prompt):
        if self.is_async:
            return asyncio.run(self.run_async(model, search, prompt))
        return self.ask(model, search, prompt)

    async def run_async(self, model, plain_search, prompt):
        async def search(query: str) -> str:
            """Search the archive."""
            return await asyncio.to_thread(plain_search, query)

        if not self.is_async:
            return await asyncio.to_thread(self.ask, model, plain_search, prompt)
        return await self.ask(model, search if self.cuts_tool else plain_search, prompt)


def way(ask, streams=False, in_thread=False):
    """`in_thread` is for an async entry point that only hands a blocking one to a thread."""
    awaited = inspect.iscoroutinefunction(ask) and not in_thread
    return pytest.param(Way(ask, streams or awaited, awaited), id=ask.__name__)


def tool(on_call=lambda query: None):
    """A `search` function, and the list of the queries that it has run."""
    runs = []

    def search(query: str) -> str:
        """Search the archive."""
        runs.append(query)
        return on_call(query) or ("No results." if query == "needle" else f"Page {query} tells of {query}.")

    return search, runs


def apart(work):
    """Runs this on a thread with no event loop, as part of the caller's work."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, work).result()


def speaker(request):
    """The system prompt, where each agent has its name for one."""
    return request.messages[0]["content"]


def killed_by(run, *args, **options):
    with pytest.raises(loopstop.AgentKilled) as caught:
        run(*args, **options)
    return caught.value


class Contract:
    # False for a bare client, which knows of no tools: a tool that the loop has in hand still runs.
    gates_tools = True

    def asks_for(self, *queries):
        return Reply(calls=[Call("search", {"query": query}) for query in queries])

    def answers(self, text):
        return say(text)

    def script(self, on_request=lambda task, step: None):
        """Frameworks wrap the prompt in words of their own, and some rewrite the history."""
        steps = Counter()

        def reply(request):
            task = next(task for task in (LOOP, HEALTHY, LONG) if task in str(request.messages))
            step, steps[task] = steps[task], steps[task] + 1
            if special := on_request(task, step):
                return special
            if step >= {LOOP: 40, HEALTHY: 3, LONG: 59}[task]:
                return self.answers("Done.")
            return self.asks_for("needle" if task == LOOP else str(step))

        return reply

    def kill(self, server, session_id):
        order = server.kill(session=session_id)
        eventually(lambda: server.acknowledged(order, "received"))
        return order

    def test_a_loop_is_stopped_and_the_caller_gets_the_finding(self, way, scripted, recorded):
        model, (search, runs) = scripted(self.script()), tool()
        with pytest.raises(loopstop.AgentKilled) as caught:
            way.run(model, search, LOOP)
        assert caught.value.finding.message == "search ran 5 times with the same arguments and result"
        assert (len(model.requests), len(runs)) == (5, 5)
        (report,) = recorded()
        assert (report.session_id, report.llm_calls, report.tool_calls) == (caught.value.session_id, 5, 5)
        assert report.findings == [caught.value.finding]

    def test_calls_and_tokens_are_what_the_model_saw_in_sixty_calls(self, way, scripted, recorded):
        model, (search, runs) = scripted(self.script()), tool()
        assert way.run(model, search, LONG) == "Done."
        (report,) = recorded()
        assert (report.verdict, report.runs, len(model.requests)) == ("ok", 1, 60)
        assert (report.llm_calls, report.tool_calls) == (60, len(runs))
        assert (report.input_tokens, report.output_tokens) == (model.input_tokens, model.output_tokens)

    def test_the_same_call_many_times_in_one_reply_is_no_loop(self, way, scripted, recorded):
        batch = self.asks_for(*["needle"] * 6, "other")
        model, (search, runs) = scripted(self.script(lambda _, step: step == 0 and batch)), tool()
        assert way.run(model, search, HEALTHY) == "Done."
        (report,) = recorded()
        assert (report.verdict, report.llm_calls) == ("ok", 4)
        assert len(runs) <= report.tool_calls <= 9

    def test_after_an_order_the_tool_that_a_reply_asks_for_does_not_run(
        self, way, scripted, server, session_id
    ):
        loopstop.init(url=server.url)
        orders = []
        model = scripted(
            self.script(lambda _, step: step == 2 and orders.append(self.kill(server, session_id)))
        )
        search, runs = tool()
        with pytest.raises(loopstop.AgentKilled) as caught, loopstop.session(session_id):
            way.run(model, search, LONG)
        assert (len(model.requests), len(runs)) == (3, 2)
        assert eventually(lambda: orders) == [caught.value.order.id]
        eventually(lambda: server.acknowledged(orders[0], "stopped"))

    def test_an_agent_that_starts_under_an_order_does_nothing(self, way, scripted, server, session_id):
        server.kill(session=session_id)
        loopstop.init(url=server.url)
        model, (search, runs) = scripted(self.script()), tool()
        with pytest.raises(loopstop.AgentKilled), loopstop.session(session_id):
            way.run(model, search, HEALTHY)
        assert (model.requests, runs) == ([], [])

    def test_a_pause_holds_the_work_until_it_is_approved(self, way, scripted, server, session_id):
        def approve(order):
            eventually(lambda: server.acknowledged(order, "waiting"))
            while_paused.append((len(model.requests), len(runs)))
            server.release(order)

        def pause(_, step):
            if step == 1:
                body = {"match": {"session": session_id}, "reason": "a test"}
                order = server.call("POST", "/api/v1/pauses", json=body).json()["id"]
                eventually(lambda: server.acknowledged(order, "received"))
                threading.Thread(target=approve, args=[order]).start()

        loopstop.init(url=server.url)
        model, (search, runs), while_paused = scripted(self.script(pause)), tool(), []
        with loopstop.session(session_id):
            assert way.run(model, search, HEALTHY) == "Done."
        # A bare client has no say once a streamed reply is in the loop's hands.
        assert while_paused in ([(2, 1)], [(2, 1 if self.gates_tools else 2)])
        assert (len(model.requests), len(runs)) == (4, 3)

    def test_an_order_on_a_sub_agent_leaves_its_parent_running(self, way, scripted, server, session_id):
        def delegate(_):
            with pytest.raises(loopstop.AgentKilled), loopstop.session(agent="helper"):
                apart(lambda: way.run(model, inner, LOOP))

        server.kill(session=session_id, agent="helper")
        loopstop.init(url=server.url)
        model, (inner, runs) = scripted(self.script()), tool()
        with loopstop.session(session_id):
            assert way.run(model, tool(delegate)[0], HEALTHY) == "Done."
        assert (len(model.requests), runs) == (4, [])

    def test_a_reply_in_flight_is_cut_off_or_else_withheld(self, way, scripted, server, session_id):
        def slow(_, step):
            if step == 1 and way.cuts_model:
                threading.Timer(0.2, server.kill, kwargs={"session": session_id}).start()
                return replace(self.asks_for("slow"), seconds=FOR_EVER)
            return step == 1 and self.kill(server, session_id) and self.answers("Too late.")

        loopstop.init(url=server.url)
        model, (search, runs) = scripted(self.script(slow)), tool()
        with pytest.raises(loopstop.AgentKilled), loopstop.session(session_id):
            way.run(model, search, LONG)
        assert (len(model.requests), len(runs)) == (2, 1)
        eventually(lambda: model.hang_ups == way.cuts_model)

    def test_a_kill_during_a_tool_cuts_it_off_or_else_ends_the_run_after_it(
        self, way, scripted, server, session_id
    ):
        async def search(query: str) -> str:
            """Search the archive."""
            await asyncio.to_thread(server.kill, session=session_id)
            await asyncio.sleep(FOR_EVER)

        async def awaited():
            await way.ask(model, search if self.gates_tools else loopstop.tool(search), LONG)

        loopstop.init(url=server.url)
        model = scripted(self.script())
        blocking, _ = tool(lambda _: self.kill(server, session_id))
        with pytest.raises(loopstop.AgentKilled), loopstop.session(session_id):
            asyncio.run(awaited()) if way.cuts_tool else way.run(model, blocking, LONG)
        assert len(model.requests) == 1

    def test_a_sub_agent_that_loops_stops_its_parent(self, way, scripted, recorded):
        model, (inner, runs) = scripted(self.script()), tool()
        outer, _ = tool(lambda _: apart(lambda: way.run(model, inner, LOOP)))
        with pytest.raises(loopstop.AgentKilled) as caught, loopstop.session():
            way.run(model, outer if self.gates_tools else loopstop.tool(outer), HEALTHY)
        assert (caught.value.finding.detector, len(model.requests), len(runs)) == ("repeat", 1 + 5, 5)
        assert [report.llm_calls for report in recorded()] == [6]

    def test_a_sub_agent_that_starts_during_the_kill_does_nothing(self, way, scripted, server, session_id):
        def delegate(_):
            self.kill(server, session_id)
            try:
                apart(lambda: way.run(model, inner, LOOP))
            except loopstop.AgentKilled as killed:
                refusals.append(killed)
            return "I will try that again."

        loopstop.init(url=server.url)
        model, (inner, runs), refusals = scripted(self.script()), tool(), []
        with pytest.raises(loopstop.AgentKilled), loopstop.session(session_id):
            way.run(model, tool(delegate)[0], HEALTHY)
        eventually(lambda: refusals)
        assert (len(model.requests), runs) == (1, [])

    @pytest.mark.parametrize("side_by_side", ["threads", "tasks", "handlers"])
    def test_a_second_session_finishes_unharmed(self, way, scripted, recorded, side_by_side):
        begun, killed = threading.Event(), threading.Event()

        def in_step(task, step):
            # The healthy agent is in the middle of a request from before the loop starts until it is killed.
            if task == HEALTHY and step == 1:
                begun.set()
                assert killed.wait(60)
            assert task == HEALTHY or begun.wait(60)

        async def outcome(prompt):
            try:
                return await way.run_async(model, tool()[0], prompt)
            except loopstop.AgentKilled as kill:
                killed.set()
                return kill.finding.detector

        model = scripted(self.script(in_step))
        assert SIDE_BY_SIDE[side_by_side](outcome, [LOOP, HEALTHY]) == ["repeat", "Done."]
        assert sorted((one.verdict, one.llm_calls) for one in recorded()) == [("kill", 5), ("ok", 4)]

    def test_a_guarded_function_that_is_also_the_frameworks_tool_counts_once(self, way, scripted, recorded):
        search, runs = tool()
        assert way.run(scripted(self.script()), loopstop.tool(search), HEALTHY) == "Done."
        assert [report.tool_calls for report in recorded()] == [len(runs)] == [3]

    def test_a_loop_on_a_tool_that_does_not_exist_is_stopped(self, way, scripted):
        model = scripted(
            lambda _: call("serach", query="needle") if len(model.requests) < 40 else say("Done.")
        )
        with pytest.raises(loopstop.AgentKilled):
            way.run(model, tool()[0], LOOP)
        assert len(model.requests) <= 9


def in_threads(outcome, prompts):
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda prompt: asyncio.run(outcome(prompt)), prompts))


def in_tasks(outcome, prompts):
    async def together():
        return await asyncio.gather(*map(outcome, prompts))

    return asyncio.run(together())


def in_handlers(outcome, prompts):
    app = FastAPI()

    @app.get("/")
    async def handle(prompt: str):
        return JSONResponse(await outcome(prompt))

    with serving(app) as url, ThreadPoolExecutor(len(prompts)) as threads:
        return list(
            threads.map(lambda prompt: requests.get(url, {"prompt": prompt}, timeout=120).json(), prompts)
        )


SIDE_BY_SIDE = {"threads": in_threads, "tasks": in_tasks, "handlers": in_handlers}
