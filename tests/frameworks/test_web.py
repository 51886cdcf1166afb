"""Sessions over HTTP, with the clients and servers that the plain test environment lacks."""

import asyncio
import contextlib
import socket
import sys
import textwrap
import threading
from wsgiref.simple_server import make_server

import aiohttp
import aiohttp.web
import django.conf
import flask
import httpx
import pytest
import requests
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

import loopstop
from loopstop.testing import say
from tests.processes import eventually, serving
from tests.web import ClientContract, running


class TestHttpx(ClientContract):
    def get(self, url, headers, proxy):
        httpx.get(url, headers=headers, proxy=proxy, follow_redirects=True, timeout=60)


class TestAiohttp(ClientContract):
    def get(self, url, headers, proxy):
        async def get():
            async with aiohttp.ClientSession() as client, client.get(url, headers=headers, proxy=proxy):
                pass

        asyncio.run(get())


def respond(job):
    """Says which session it is in, or swallows every kill of a loop."""
    search = loopstop.tool(name="search")(lambda: "No results.")
    while job == "loop":
        with contextlib.suppress(Exception):
            search()
    with loopstop.session() as session:
        return session.id


urlpatterns = [path("<job>", lambda request, job: HttpResponse(respond(job)))]
django.conf.settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"], SECRET_KEY="a test")


def flask_app(streamed):
    app = flask.Flask("agent")
    app.get("/<job>")(lambda job: (respond(job) for _ in [1]) if streamed else respond(job))
    return app


def serving_wsgi(app):
    return running(make_server("127.0.0.1", 0, app))


@contextlib.contextmanager
def serving_aiohttp():
    async def handle(request):
        return aiohttp.web.Response(text=respond(request.match_info["job"]))

    app, loop = aiohttp.web.Application(), asyncio.new_event_loop()
    app.router.add_get("/{job}", handle)
    runner = aiohttp.web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(aiohttp.web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


SERVERS = {
    "flask": lambda: serving_wsgi(flask_app(streamed=False)),
    "flask, streamed": lambda: serving_wsgi(flask_app(streamed=True)),
    "django": lambda: serving_wsgi(get_wsgi_application()),
    "django, asgi": lambda: serving(get_asgi_application()),
    "aiohttp": serving_aiohttp,
}


@pytest.fixture(params=SERVERS)
def url(request):
    with SERVERS[request.param]() as url:
        yield url


def test_a_handler_joins_its_callers_session_unless_the_request_was_passed_on(url):
    with requests.Session() as http:
        with loopstop.session("caller"):
            assert http.get(f"{url}/who").text == "caller"
            assert http.get(f"{url}/who", headers={"X-Forwarded-For": "203.0.113.7"}).text != "caller"
        assert http.get(f"{url}/who").text != "caller"


def test_a_handler_that_swallows_its_kill_is_ended_and_the_server_goes_on(url, recorded):
    with loopstop.session("doomed"):
        assert requests.get(f"{url}/loop", timeout=60).status_code == 500
    assert requests.get(f"{url}/who", timeout=60).status_code == 200
    assert {report.session_id: report.verdict for report in recorded()}["doomed"] == "kill"


def test_the_workers_of_a_preloaded_gunicorn_export_spans_and_get_orders(
    server, scripted, spawn, tmp_path, session_id
):
    (tmp_path / "app.py").write_text(
        textwrap.dedent("""
            import os, flask, openai

            app = flask.Flask("agent")

            def ask(task):
                with openai.OpenAI() as client:
                    client.chat.completions.create(model="m", messages=[{"role": "user", "content": task}])

            ask("Warm up, before the fork.")

            @app.get("/<task>")
            def take(task):
                try:
                    ask(task)
                except Exception as error:
                    return f"{os.getpid()} {type(error).__name__}"
                return f"{os.getpid()} answered"
        """)
    )
    model = scripted([say("Hello.")])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        gunicorn = ("gunicorn", "--preload", "--workers", 2, "--bind", f"fd://{descriptor}", "app:app")
        options = ("--url", server.url, "--service", session_id)
        environment = model.environment | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        spawn(
            "run",
            *options,
            "--",
            sys.executable,
            "-m",
            *gunicorn,
            env=environment,
            pass_fds=[descriptor],
            cwd=tmp_path,
        )

    def outcomes_of_both_workers():
        outcomes = {}

        def ask():
            # A connection that says nothing holds one worker, which leaves the request to the other.
            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))):
                outcomes.update([requests.get(f"{url}/greet", timeout=60).text.split()])
            return len(outcomes) == 2

        eventually(ask)
        return outcomes

    def stored_calls():
        own = [one["session_id"] for one in server.get("/sessions") if session_id in one["services"]]
        return sum(server.report(session)["llm_calls"] for session in own)

    workers = outcomes_of_both_workers()
    assert set(workers.values()) == {"answered"}
    made = len(model.requests)
    eventually(lambda: stored_calls() == made)
    order = server.kill(service=session_id)
    eventually(lambda: len(server.acknowledged(order, "received")) == 3)
    assert (outcomes_of_both_workers(), len(model.requests)) == (dict.fromkeys(workers, "AgentKilled"), made)
    server.release(order)
    eventually(lambda: outcomes_of_both_workers() == workers)
