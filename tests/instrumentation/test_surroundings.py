"""The library among the host's finalizers, log handlers, other patches and shutdown."""

import gc
import threading

import pytest

import loopstop
from loopstop._internal import lifecycle
from loopstop._internal.agent_run import AgentRun, Entry
from loopstop.testing import call
from tests import processes
from tests.processes import AGENT, eventually, free_port, python

LOOP = [call("search_web", query="acme")] * 12
# A deadlock ends the program with its stacks.
WATCHED = "import faulthandler; faulthandler.dump_traceback_later(60, exit=True)"


def run(source, model, *options, **env):
    return processes.loopstop("run", *options, "--", *python(source), env=model.environment | env)


@pytest.mark.parametrize("has_server", [False, True])
def test_an_agent_whose_first_call_comes_after_the_main_thread_has_ended_is_stopped(scripted, has_server):
    model = scripted(LOOP)
    source = f"""
        import runpy, threading, openai
        def agent():
            threading.main_thread().join()
            runpy.run_path({AGENT[1]!r}, run_name="__main__")
        threading.Thread(target=agent).start()
    """
    done = run(source, model, LOOPSTOP_URL=f"http://127.0.0.1:{free_port()}" if has_server else "off")
    assert len(model.requests) == 5, done.stderr


def test_a_thread_runs_where_an_earlier_patch_unbinds_its_run_as_sentry_does(greeter):
    source = """
        import threading
        start = threading.Thread.start
        def patched(thread):
            function = getattr(thread.run, "__func__", thread.run)
            thread.run = lambda: function(thread)
            start(thread)
        threading.Thread.start = patched
        import os; del os.environ["LOOPSTOP_DISABLED"]
        import loopstop
        with loopstop.session("ours"):
            threading.Thread(target=lambda: print(loopstop.context_headers()["baggage"])).start()
    """
    done = run(source, greeter, LOOPSTOP_DISABLED="1")
    assert done.stdout.startswith("loopstop.session.id=ours,"), done.stderr


@pytest.mark.parametrize(
    "block",
    [lambda: loopstop.session("left"), lambda: AgentRun(lambda: Entry(object(), session="left")).whole()],
    ids=["session", "agent"],
)
def test_an_abandoned_generator_does_not_take_along_the_session_in_which_it_is_collected(block, greet, calls):
    def chunks():
        with block():
            yield

    abandoned = [chunks()]
    reader = threading.Thread(target=lambda: next(abandoned[0]))
    reader.start()
    reader.join()
    with loopstop.session("ours"):
        abandoned.clear()
        gc.collect()
        greet()
    assert calls()["ours"] == 1


def test_a_log_handler_that_sends_over_http_does_not_deadlock_with_a_warning(greeter):
    source = f"""
        {WATCHED}
        import logging, threading, urllib.request, loopstop
        from contextlib import suppress
        handling, warning = threading.Event(), threading.Event()
        class Shipper(logging.Handler):
            def emit(self, record):
                handling.set()
                warning.wait()
                with suppress(OSError):
                    urllib.request.urlopen({greeter.url!r}).close()
        shipper = Shipper()
        for name in ("host", "loopstop"):
            logging.getLogger(name).addHandler(shipper)
        logging.getLogger("loopstop").addFilter(lambda _: warning.set() or True)
        with loopstop.session():
            threading.Thread(target=logging.getLogger("host").error, args=["Something else."]).start()
            handling.wait()
            for _ in range(9):
                loopstop.tool(lambda: "same")()
        print("done")
    """
    done = run(source, greeter, "--observe")
    assert done.stdout == "done\n", done.stderr


def test_a_session_that_is_collected_on_the_order_feeds_thread_does_not_deadlock_with_a_gate(greeter, server):
    source = f"""
        {WATCHED}
        import threading, time, loopstop
        from loopstop._internal import lifecycle
        from loopstop_detection.orders import StandingOrders
        def chunks():
            with loopstop.session():
                yield
        abandoned = [chunks()]
        next(abandoned[0])
        runtime, adding, gating = lifecycle.runtime(), threading.Event(), threading.Event()
        runtime.gate.await_orders()
        add = StandingOrders.add
        def collecting(*args):
            adding.set()
            gating.wait()
            abandoned.clear()
            add(*args)
        StandingOrders.add = collecting
        import requests
        requests.post("{server.url}/api/v1/kills", json=dict(match=dict(session="other"), reason="a test"))
        adding.wait()
        with runtime.lock:
            gating.set()
            runtime.gate.check(None)
        print("done")
    """
    done = run(source, greeter, LOOPSTOP_URL=server.url)
    assert done.stdout == "done\n", done.stderr


def test_a_reply_that_came_while_the_lock_was_busy_is_known_before_its_tools_run(scripted, agent, recorded):
    runtime, held = lifecycle.runtime(), threading.Event()

    def hold():
        with runtime.lock:
            held.set()
            eventually(lambda: runtime._put_off)
            # Longer than the reply waits. A slow machine can hide the fault, but cannot fail the test.
            threading.Event().wait(0.5)

    def script(_):
        threading.Thread(target=hold).start()
        held.wait()
        return call("search")

    agent(scripted(script)).request()
    loopstop.tool(name="search")(lambda: "Found.")()
    assert [(report.llm_calls, report.tool_calls) for report in recorded()] == [(1, 1)]


def test_a_signal_handler_may_call_a_tool_while_the_gate_reads_the_orders(greeter):
    source = f"""
        {WATCHED}
        import signal, loopstop
        from loopstop_detection.orders import StandingOrders
        any_stand = StandingOrders.__bool__
        def interrupted(*args):
            StandingOrders.__bool__ = any_stand
            signal.raise_signal(signal.SIGTERM)
            return any_stand(*args)
        StandingOrders.__bool__ = interrupted
        signal.signal(signal.SIGTERM, lambda *_: loopstop.tool(print)("saved"))
        loopstop.tool(print)("done")
    """
    done = run(source, greeter, LOOPSTOP_URL=f"http://127.0.0.1:{free_port()}")
    assert done.stdout == "saved\ndone\n", done.stderr
