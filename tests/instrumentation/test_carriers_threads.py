"""A session follows its work into threads and pools, and no further."""

import contextlib
import contextvars
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import loopstop
from loopstop._internal.agent_run import AgentRun, Entry
from loopstop.testing import call, say

FIND = {"role": "user", "content": "Find it."}


def test_a_thread_and_a_subclass_of_one_work_in_their_starters_session(greet, calls):
    class Greeter(threading.Thread):
        def run(self):
            greet()
            greet()

    with loopstop.session("ours"):
        for thread in (threading.Thread(target=greet), Greeter()):
            thread.start()
            thread.join()
    assert calls() == {"ours": 3}


def test_the_hosts_own_context_variables_stay_behind():
    secret = contextvars.ContextVar("secret", default="unset")
    secret.set("set")
    with loopstop.session(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(secret.get).result() == "unset"


def test_a_pools_job_belongs_to_its_submitter_and_not_to_who_started_the_worker(greet, doomed, calls):
    with ThreadPoolExecutor(1) as pool:
        doomed(lambda: pool.submit(greet).result())
        with loopstop.session("healthy"):
            assert pool.submit(greet).result() == "Hello."
        assert pool.submit(greet).result() == "Hello."
    made = calls()
    assert (made.pop("doomed"), made.pop("healthy"), list(made.values())) == (6, 1, [1])


def test_a_job_that_waited_in_a_pool_until_after_the_kill_is_refused(greet, doomed):
    go, jobs = threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(go.wait, 60)
        doomed(lambda: jobs.append(pool.submit(greet)))
        go.set()
    assert jobs[0].result() == "killed in doomed"


def test_a_sub_agent_that_is_left_running_stops_though_its_block_has_closed(greet, doomed):
    go, outcomes = threading.Event(), []
    thread = threading.Thread(target=lambda: go.wait(60) and outcomes.append(greet()))
    doomed(thread.start)
    go.set()
    thread.join()
    assert outcomes == ["killed in doomed"]


def test_a_sub_agent_in_mid_conversation_stops_even_if_its_tool_asks_a_model(scripted, agent, greet, doomed):
    began, go = threading.Event(), threading.Event()
    pages = scripted(lambda request: call("read", page=request.step) if request.step < 3 else say("Done."))

    def read(page):
        began.set()
        go.wait(60)
        return f"{greet()} {page}"

    def sub_agent():
        with contextlib.suppress(loopstop.AgentKilled):
            agent(pages, tool=read).ask("Read it all.")

    thread = threading.Thread(target=sub_agent)
    doomed(lambda: (thread.start(), began.wait()))
    go.set()
    thread.join()
    assert len(pages.requests) == 1


def serve(jobs, results):
    while job := jobs.get():
        results.put(job())


def test_a_worker_that_was_started_in_a_killed_session_serves_others_afterwards(greet, doomed):
    jobs, results = queue.SimpleQueue(), queue.SimpleQueue()
    worker = threading.Thread(target=serve, args=(jobs, results), daemon=True)
    doomed(lambda: (worker.start(), jobs.put(greet), results.get()))
    for job in (greet, loopstop.tool(lambda: "Hello."), None):
        jobs.put(job)
    assert [results.get(timeout=60), results.get(timeout=60)] == ["Hello.", "Hello."]


@pytest.mark.parametrize("kind", [queue.Queue, queue.PriorityQueue])
def test_a_worker_does_a_strangers_job_outside_the_session_that_started_it_even_while_that_is_open(
    kind, greeter, agent
):
    jobs, results = kind(), queue.SimpleQueue()
    worker = threading.Thread(target=serve, args=(jobs, results), daemon=True)

    @loopstop.tool
    def search(query):
        return "No results."

    with loopstop.session("doomed"):
        worker.start()
        with pytest.raises(loopstop.AgentKilled):
            agent(greeter, tool=search).ask("Find it.")
        with loopstop.session("stranger"):
            jobs.put(lambda: agent(greeter).client.chat.completions.create(model="m", messages=[FIND]).id)
        assert results.get(timeout=60)
    jobs.put(None)
    assert len(greeter.requests) == 6


def test_a_sessions_own_workers_stay_in_it_while_it_is_open(greet, calls):
    jobs = queue.Queue()
    with loopstop.session("ours"):
        for job in (greet, greet, None):
            jobs.put(job)
        worker = threading.Thread(target=serve, args=(jobs, queue.Queue()))
        worker.start()
        worker.join()
    assert calls() == {"ours": 2}


def test_a_worker_that_a_killed_run_started_and_never_used_refuses_no_job(greet, doomed):
    jobs, results = queue.Queue(), queue.Queue()
    doomed(threading.Thread(target=serve, args=(jobs, results), daemon=True).start)
    for job in (greet, None):
        jobs.put(job)
    assert results.get(timeout=60) == "Hello."


@contextlib.contextmanager
def killed_framework_agent():
    with pytest.raises(loopstop.AgentKilled), AgentRun(lambda: Entry(object(), prompt="Go.")).whole():
        yield


def test_an_unwind_ends_a_thread_without_a_traceback(greeter, agent, monkeypatch):
    failures = []
    monkeypatch.setattr(threading, "excepthook", failures.append)
    thread = threading.Thread(target=agent(greeter).ask)
    with killed_framework_agent():
        thread.start()
        thread.join()
    assert (failures, len(greeter.requests)) == ([], 5)


def test_a_future_holds_an_ordinary_kill_and_never_an_unwind(greeter, agent):
    with killed_framework_agent(), ThreadPoolExecutor(1) as pool:
        future = pool.submit(agent(greeter).ask)
    assert isinstance(future.exception(), loopstop.AgentKilled)


def test_nothing_is_carried_while_loopstop_is_disabled(greet, calls, monkeypatch):
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait(60) and greet())
    with loopstop.session("ours"):
        with monkeypatch.context() as patch:
            patch.setenv("LOOPSTOP_DISABLED", "1")
            thread.start()
        go.set()
        thread.join()
    assert calls()["ours"] == 0
