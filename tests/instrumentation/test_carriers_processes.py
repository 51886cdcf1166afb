"""A session follows its work into child processes, and no further."""

import asyncio
import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pytest

import loopstop
from loopstop._internal.errors import Unwind
from loopstop.testing import call, say
from tests.processes import python

SHOW = python("import json, os; print(json.dumps(dict(os.environ)))")
# For each line, it says which session a new piece of work is in, and whether that work may run.
WORKER = python("""
    import sys, loopstop
    for line in sys.stdin:
        try:
            with loopstop.session() as session:
                loopstop.tool(lambda: line)()
            print("ran in", session.id, flush=True)
        except loopstop.AgentKilled:
            print("killed in", session.id, flush=True)
""")
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def environment_of_child(**options):
    return json.loads(subprocess.check_output(SHOW, **options))


def give_job(worker):
    print("a job", file=worker.stdin, flush=True)
    return worker.stdout.readline().strip()


def work(_=None):
    try:
        with loopstop.session() as session:
            loopstop.tool(lambda: os.urandom(4).hex())()
    except loopstop.AgentKilled:
        return f"killed in {session.id}"
    return f"ran in {session.id}"


def serve(pipe):
    while pipe.recv():
        pipe.send(work())


def test_a_child_gets_the_variables_and_neither_environment_of_the_hosts_changes():
    own, before = {"PATH": os.environ["PATH"], "BAGGAGE": "tenant=a%20b;ttl=3"}, dict(os.environ)
    given = dict(own)
    with loopstop.session("ours"):
        inherited, explicit = environment_of_child(), environment_of_child(env=given)
    assert (given, dict(os.environ)) == (own, before)
    assert inherited["BAGGAGE"].startswith("loopstop.session.id=ours,")
    assert explicit["BAGGAGE"].startswith("tenant=a%20b;ttl=3,loopstop.session.id=ours,")
    assert inherited["TRACEPARENT"] == explicit["TRACEPARENT"]
    assert "LOOPSTOP_URL" in inherited.keys() - explicit.keys()
    assert "BAGGAGE" not in environment_of_child()


def test_the_hosts_own_traceparent_is_kept():
    theirs = f"00-{'a' * 32}-{'b' * 16}-01"
    with loopstop.session():
        assert environment_of_child(env={"TRACEPARENT": theirs})["TRACEPARENT"] == theirs


def test_an_asyncio_child_behind_a_shell_joins_the_session():
    async def ask():
        async with loopstop.session("ours"):
            child = await asyncio.create_subprocess_exec(
                "sh", "-c", 'echo job | "$@"', "sh", *WORKER, stdout=subprocess.PIPE
            )
            return (await child.communicate())[0]

    assert asyncio.run(ask()) == b"ran in ours\n"


def test_a_child_of_a_plain_tool_joins_a_loop_that_has_no_block(scripted, agent, calls):
    said = []

    def delegate():
        with subprocess.Popen(WORKER, **PIPES) as worker:
            said.extend([give_job(worker), give_job(worker)])
        return "done"

    agent(scripted([call("delegate"), say("Done.")]), tool=delegate).ask()
    assert "BAGGAGE" not in environment_of_child()
    (session,) = calls()
    assert said == [f"ran in {session}"] * 2


def test_a_child_that_a_killed_run_starts_is_refused_with_no_server(greeter, agent):
    @loopstop.tool
    def delegate():
        with pytest.raises(loopstop.AgentKilled):
            agent(greeter).ask()
        return subprocess.Popen(WORKER, **PIPES)

    with loopstop.session("doomed"):
        worker = delegate()
    with worker:
        assert give_job(worker) == "killed in doomed"


def test_a_lasting_child_leaves_the_session_when_its_block_closes_and_leaves_no_file():
    with loopstop.session("ours"):
        worker = subprocess.Popen(WORKER, **PIPES)
        assert [give_job(worker), give_job(worker)] == ["ran in ours"] * 2
        sign = Path(environment_of_child()["LOOPSTOP_LENDER"].partition(":")[2])
        assert sign.exists()
    with worker:
        assert give_job(worker) != "ran in ours"
    assert not sign.exists()


def test_a_child_that_is_no_agent_passes_the_session_on_and_loads_nothing_heavy():
    middle = python(f"""
        import subprocess, sys
        from loopstop._internal import under_run
        under_run.start()
        subprocess.run({WORKER!r}, input=b"1\\n2\\n")
        print("pydantic" in sys.modules or "opentelemetry" in sys.modules)
    """)
    with loopstop.session("ours"):
        assert subprocess.check_output(middle, text=True) == "ran in ours\nran in ours\nFalse\n"


def test_a_child_with_a_session_of_its_own_passes_that_one_on():
    middle = python(f"""
        import subprocess, loopstop
        with loopstop.session("theirs"):
            subprocess.run({WORKER!r}, input=b"job")
    """)
    with loopstop.session("ours"):
        assert subprocess.check_output(middle) == b"ran in theirs\n"


def test_nothing_is_added_while_loopstop_is_disabled(monkeypatch):
    with loopstop.session():
        monkeypatch.setenv("LOOPSTOP_DISABLED", "1")
        assert "BAGGAGE" not in environment_of_child()


@pytest.fixture(params=["fork", "spawn"])
def context(request, monkeypatch):
    # A spawned child finds this module by its name.
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[2])])
    return multiprocessing.get_context(request.param)


def test_a_process_works_in_its_starters_session_until_the_block_closes(context):
    here, there = context.Pipe()
    process = context.Process(target=serve, args=(there,), daemon=True)

    def ask():
        here.send(True)
        assert here.poll(60)
        return here.recv()

    with loopstop.session("ours"):
        process.start()
        assert [ask(), ask()] == ["ran in ours"] * 2
    assert ask() != "ran in ours"
    here.send(False)
    process.join()
    assert process.exitcode == 0


def test_an_unwind_ends_a_forked_process_without_a_traceback(capfd):
    def unwind():
        raise Unwind(loopstop.AgentKilled("a test"))

    with loopstop.session():
        process = multiprocessing.get_context("fork").Process(target=unwind)
        process.start()
        process.join()
    assert (process.exitcode, capfd.readouterr().err) == (1, "")


def assert_jobs_are_their_submitters(start_pool, submit, greeter, agent):
    @loopstop.tool
    def delegate():
        pool = start_pool()
        with pytest.raises(loopstop.AgentKilled):
            agent(greeter).ask()
        return pool, submit(pool)

    with loopstop.session("doomed"):
        pool, first = delegate()
    with pool:
        with loopstop.session("healthy"):
            assert (first, submit(pool)) == ("killed in doomed", "ran in healthy")
        assert submit(pool) not in ("killed in doomed", "ran in doomed", "ran in healthy")


def test_a_process_pools_job_is_its_submitters(context, greeter, agent):
    assert_jobs_are_their_submitters(lambda: context.Pool(1), lambda pool: pool.apply(work), greeter, agent)


def test_a_process_executors_job_is_its_submitters(context, greeter, agent):
    assert_jobs_are_their_submitters(
        lambda: ProcessPoolExecutor(1, context), lambda pool: pool.submit(work).result(), greeter, agent
    )


@pytest.mark.parametrize("method", ["map", "imap", "imap_unordered"])
def test_a_mapped_job_is_its_submitters(method, greeter, agent):
    def submit(pool):
        return next(iter(getattr(pool, method)(func=work, iterable=[1])))

    assert_jobs_are_their_submitters(lambda: ThreadPool(1), submit, greeter, agent)
