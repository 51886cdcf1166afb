import signal
import subprocess
import sys

import pytest

from loopstop.testing import call, say
from tests.processes import AGENT, SENTENCE, analyzed, complaint, free_port, loopstop, python

LOOP = [call("search_web", query="acme")] * 30 + [say("I give up.")]


@pytest.mark.parametrize("name", ["trace.pb", "trace.jsonl"])
def test_with_no_server_a_loop_ends_in_one_sentence_and_its_recording_tells_the_same(
    scripted, tmp_path, name
):
    model = scripted(LOOP)
    done = loopstop("run", "--record", name, "--", *AGENT, env=model.environment, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (3, SENTENCE + "\n")
    assert (done.stdout.count("searching"), len(model.requests)) == (5, 5)
    (report,) = analyzed(tmp_path / name)
    assert (report["verdict"], report["llm_calls"], report["tool_calls"]) == ("kill", 5, 5)
    assert (report["services"], report["input_tokens"]) == (["agent"], model.input_tokens)
    assert loopstop("run", "--record", tmp_path / name, "--", "true").returncode == 0
    assert analyzed(tmp_path / name) == [report]


def test_a_healthy_agent_sends_and_prints_just_what_it_does_without_loopstop(scripted):
    script = [call("search_web", query="a"), call("search_web", query="b"), say("Found it.")]
    bare_model, guarded_model = scripted(script), scripted(script)
    bare = subprocess.run(AGENT, env=bare_model.environment, capture_output=True, text=True)
    guarded = loopstop("run", "--", *AGENT, env=guarded_model.environment)
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (0, bare.stdout, "")
    assert guarded_model.requests == bare_model.requests


def test_a_dead_server_is_logged_once_and_the_loop_is_still_stopped(scripted):
    url = f"http://127.0.0.1:{free_port()}"
    done = loopstop(
        "run", "--url", url, "--", *AGENT, env=scripted(LOOP).environment | {"OTEL_SDK_DISABLED": "true"}
    )
    away = f"Loopstop cannot use its server: no server answers at {url}. Local detection goes on."
    assert done.stderr.splitlines() == [away, SENTENCE]


def test_observe_and_policy_reach_the_agent(scripted, tmp_path):
    (tmp_path / "p.toml").write_text("[detectors.repeat]\ntimes = 3")
    model = scripted(LOOP)
    done = loopstop(
        "run", "--observe", "--policy", "p.toml", "--", *AGENT, env=model.environment, cwd=tmp_path
    )
    assert (done.returncode, len(model.requests)) == (0, 31)
    assert "would have stopped this agent: search_web ran 3 times" in done.stderr


def test_a_script_that_swallows_the_kill_forever_still_ends(scripted):
    stubborn = python("""
        import openai
        client, messages = openai.OpenAI(), [{"role": "user", "content": "Go."}]
        while True:
            try:
                reply = client.chat.completions.create(model="m", messages=messages).choices[0].message
                result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "No."}
                messages += [reply, result]
            except Exception:
                pass
    """)
    model = scripted(LOOP)
    done = loopstop("run", "--", *stubborn, env=model.environment)
    assert (done.returncode, done.stderr, len(model.requests)) == (3, SENTENCE + "\n", 5)


def test_the_hosts_own_tracing_goes_on_and_gets_no_content(scripted, tmp_path):
    host = python(f"""
        import runpy
        from opentelemetry import trace
        from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        OpenAIInstrumentor().instrument()
        runpy.run_path({AGENT[1]!r}, run_name="__main__")
        spans = exporter.get_finished_spans()
        print([(span.name, "gen_ai.input.messages" in span.attributes) for span in spans])
    """)
    model = scripted([say("Hello.")])
    done = loopstop("run", "--record", tmp_path / "trace", "--", *host, env=model.environment)
    assert (done.stdout, done.stderr) == ("Hello.\n[('chat gpt-4o-mini', False)]\n", "")
    assert analyzed(tmp_path / "trace")[0]["input_tokens"] == model.input_tokens


def test_a_forked_child_is_guarded_and_recorded(tmp_path):
    forking = python("""
        import os, sys, loopstop
        status = loopstop.tool(lambda: "stuck")
        with loopstop.session("parent"):
            status()
        if os.fork() == 0:
            with loopstop.session("child"):
                while True:
                    status()
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert loopstop("run", "--record", tmp_path / "trace", "--", *forking).returncode == 3
    assert {r["session_id"]: r["tool_calls"] for r in analyzed(tmp_path / "trace")} == {
        "parent": 1,
        "child": 5,
    }


def test_the_exit_code_and_other_tracebacks_are_the_commands_own():
    assert loopstop("run", "--", *python("raise SystemExit(42)")).returncode == 42
    assert loopstop("run", "--", *python("1 / 0")).stderr.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_signals_reach_the_command(spawn, number):
    waiting = python(f"""
        import signal, sys, time
        signal.signal({int(number)}, lambda *_: sys.exit(7))
        print("ready", flush=True)
        time.sleep(100)
    """)
    process = spawn("run", "--", *waiting)
    process.stdout.readline()
    process.send_signal(number)
    assert process.wait(60) == 7


def test_a_python_that_lacks_loopstop_is_named_and_still_runs(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    done = loopstop("run", "--", tmp_path / "bare/bin/python", "-c", "print('ran')")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert f"{tmp_path}/bare/bin/python cannot load Loopstop" in done.stderr
    assert "NOT traced" in loopstop("run", "--", sys.executable, "-I", "-c", "pass").stderr


def test_a_python_that_is_no_agent_keeps_its_sitecustomize_and_loads_nothing_heavy(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    probe = python("import sys; print({'pydantic', 'requests', 'opentelemetry.sdk'} & set(sys.modules))")
    # The first line is from the `loopstop` command's own Python.
    assert loopstop("run", "--", *probe, env={"PYTHONPATH": str(tmp_path)}).stdout.endswith("mine\nset()\n")


def test_mistakes_are_named_before_the_command_starts(tmp_path):
    (tmp_path / "agent.py").write_text("print('precious')")
    assert "command not found: no-such" in complaint(loopstop("run", "--", "no-such"))
    assert "no file and no preset" in complaint(loopstop("run", "--policy", "nope", "--", "true"))
    assert "is not a recording" in complaint(loopstop("run", "--record", tmp_path / "agent.py", "--", "true"))
    assert (tmp_path / "agent.py").read_text() == "print('precious')"


def test_a_kill_holds_in_a_forked_worker_whose_spans_reach_the_server(server, session_id):
    forking = python(f"""
        import contextlib, multiprocessing, loopstop
        status = loopstop.tool(lambda: print("ran", flush=True))
        def work():
            with contextlib.suppress(loopstop.AgentKilled):
                status()
            with loopstop.session("{session_id}"):
                status()
        with loopstop.session():
            for _ in range(5):
                status()
            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start()
            worker.join()
    """)
    assert loopstop("run", "--url", server.url, "--", *forking).stdout == "ran\n" * 6
    assert server.report(session_id)["tool_calls"] == 1
