"""Starting late, twice or not at all."""

import pytest

import loopstop
from loopstop.testing import Reply, call, say
from tests import processes
from tests.processes import AGENT, analyzed, python

LOOP = [call("search_web", query="acme")] * 12 + [say("I give up.")]


def run(source, model, *options, **env):
    return processes.loopstop("run", *options, "--", *python(source), env=model.environment | env)


def test_init_may_come_twice_and_after_a_client_has_been_used(scripted, tmp_path):
    model = scripted(LOOP)
    source = f"""
        import os; del os.environ["LOOPSTOP_DISABLED"]
        import loopstop, openai
        create = openai.OpenAI().chat.completions.with_raw_response.create
        create(model="m", messages=[dict(role="user", content="Before.")])
        messages = [dict(role="user", content="Find it.")]
        while True:
            loopstop.init(record={str(tmp_path / "trace")!r})
            reply = create(model="m", messages=messages).parse().choices[0].message
            messages += [reply, dict(role="tool", tool_call_id=reply.tool_calls[0].id, content="Nothing.")]
    """
    assert "AgentKilled" in run(source, model, LOOPSTOP_DISABLED="1").stderr
    assert len(model.requests) == 1 + 5
    assert [(report["llm_calls"], report["tool_calls"]) for report in analyzed(tmp_path / "trace")] == [
        (5, 5)
    ]


def test_a_cell_that_calls_init_and_is_run_again_starts_a_new_run(scripted, agent):
    model = scripted(LOOP)
    for _ in range(3):
        loopstop.init(service="notebook")
        with pytest.raises(loopstop.AgentKilled), loopstop.session("cell"):
            agent(model).ask()
    assert len(model.requests) == 3 * 5


def test_disabled_it_patches_starts_checks_and_records_nothing(scripted, tmp_path):
    model = scripted(LOOP)
    source = f"""
        import runpy, sys, threading, loopstop
        loopstop.init(policy="no such policy")
        with loopstop.session("mine") as session:
            runpy.run_path({AGENT[1]!r}, run_name="__main__")
            results = [loopstop.tool(lambda: "same")() for _ in range(9)]
            headers = loopstop.context_headers()
        print(session.id, len(results), headers, threading.active_count())
        print([name for name in sys.modules if name.startswith("loopstop._internal.adapters.")])
    """
    done = run(source, model, "--record", tmp_path / "trace", "--policy", "nor this", LOOPSTOP_DISABLED="1")
    assert (done.stdout.splitlines()[-3:], done.stderr) == (["I give up.", "mine 9 {} 1", "[]"], "")
    assert not (tmp_path / "trace").exists()


def test_every_step_is_seen_whatever_the_host_samples(scripted, tmp_path):
    model = scripted(LOOP)
    source = f"""
        import runpy
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
        with trace.get_tracer("host").start_as_current_span("request") as span:
            assert not span.is_recording()
            runpy.run_path({AGENT[1]!r}, run_name="__main__")
    """
    done = run(source, model, "--record", tmp_path / "trace", OTEL_TRACES_SAMPLER="always_off")
    assert (done.returncode, len(model.requests), analyzed(tmp_path / "trace")[0]["llm_calls"]) == (3, 5, 5)


@pytest.mark.parametrize("status", [401, 500, 503])
def test_a_server_that_refuses_is_logged_once_and_harms_nothing(scripted, status):
    async def refuse(scope, _, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": status})
            await send({"type": "http.response.body"})

    model = scripted(
        [*(call("search_web", query=f"page {n}") for n in range(3)), Reply(text="Done.", seconds=0.5)]
    )
    with processes.serving(refuse) as url:
        done = processes.loopstop("run", "--url", url, "--", *AGENT, env=model.environment)
    (warning,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout.splitlines()[-1], str(status) in warning) == (0, "Done.", True)
