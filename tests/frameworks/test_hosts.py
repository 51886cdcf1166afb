"""Notebooks, task queues and other instrumentors."""

import json
import os
import subprocess

import pytest
from celery import Celery
from IPython.core.interactiveshell import InteractiveShell

import loopstop
from loopstop.testing import call, say
from tests.frameworks.contract import LOOP, tool
from tests.frameworks.test_openai_client import chat
from tests.processes import AGENT, python

LOOPING = [call("search", query="needle")]


def test_running_a_notebooks_cell_again_starts_a_new_run_and_a_retry_within_it_does_not(scripted, tmp_path):
    model = scripted(LOOPING)
    names = {"loopstop": loopstop, "ask": lambda: chat(model, tool()[0], LOOP)}
    cell = """
for attempt in range(3):
    try:
        with loopstop.session("notebook"):
            ask()
    except loopstop.AgentKilled:
        pass
"""
    shell = InteractiveShell.instance(user_ns=names, ipython_dir=str(tmp_path))
    try:
        for _ in range(2):
            shell.run_cell(cell, store_history=True).raise_error()
    finally:
        shell.restore_sys_module_state()
        InteractiveShell.clear_instance()
    assert len(model.requests) == 2 * 5


def test_celery_as_the_docs_set_it_up_does_not_retry_a_kill(scripted):
    model, app = scripted(LOOPING), Celery(set_as_current=False)

    @app.task(autoretry_for=(Exception,), dont_autoretry_for=(loopstop.AgentKilled,))
    def research():
        return chat(model, tool()[0], LOOP)

    failure = research.apply().result
    assert (type(failure), failure.finding.detector, len(model.requests)) == (
        loopstop.AgentKilled,
        "repeat",
        5,
    )


@pytest.mark.parametrize("order", ["instrument(); start()", "start(); instrument()"])
def test_beside_openinference_each_call_is_seen_once_by_each(scripted, recorded, tmp_path, order):
    host = python(f"""
        import json, runpy, loopstop
        from openinference.instrumentation import TraceConfig
        from openinference.instrumentation.openai import OpenAIInstrumentor
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        hidden = TraceConfig(hide_inputs=True, hide_outputs=True)
        instrument = lambda: OpenAIInstrumentor().instrument(tracer_provider=provider, config=hidden)
        start = lambda: loopstop.init(record={str(tmp_path / "trace.pb")!r})
        {order}
        try:
            runpy.run_path({AGENT[1]!r}, run_name="__main__")
        except loopstop.AgentKilled:
            print(json.dumps([dict(span.attributes) for span in exporter.get_finished_spans()]))
    """)
    model = scripted([call("search_web", query="acme")] * 9 + [say("I give up.")])
    done = subprocess.run(host, env=os.environ | model.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    hosts_spans = json.loads(done.stdout.splitlines()[-1])
    assert sum(span.get("llm.token_count.prompt", 0) for span in hosts_spans) == model.input_tokens
    assert "acme" not in str(hosts_spans).lower()
    assert [(one.llm_calls, one.input_tokens) for one in recorded()] == [(5, model.input_tokens)]
