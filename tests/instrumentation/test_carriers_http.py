"""A session follows HTTP calls between the user's own services, and no others."""

import asyncio
import contextlib
import urllib.request

import httpx2
import pytest
import requests
from fastapi import FastAPI
from openai import OpenAI
from opentelemetry import context
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

import loopstop
from loopstop._internal.carriers.peers import Peers
from loopstop.testing import Call, Reply, call, say
from tests.processes import serving
from tests.web import ClientContract, answering, listening


class TestRequests(ClientContract):
    def get(self, url, headers, proxy):
        requests.get(url, headers=headers, proxies={"http": proxy} if proxy else {}, timeout=60)


class TestUrllib(ClientContract):
    def get(self, url, headers, proxy):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({"http": proxy} if proxy else {}))
        opener.open(urllib.request.Request(url, headers=headers)).close()


class TestHttpx2(ClientContract):
    def get(self, url, headers, proxy):
        httpx2.get(url, headers=headers, proxy=proxy, follow_redirects=True, timeout=60)


class TestAsyncHttpx2(ClientContract):
    def get(self, url, headers, proxy):
        async def get():
            async with httpx2.AsyncClient(proxy=proxy, follow_redirects=True, timeout=60) as client:
                await client.get(url, headers=headers)

        asyncio.run(get())


def test_only_names_and_addresses_that_cannot_be_public_are_peers_by_default():
    ours = ["localhost", "127.0.0.1", "[::1]", "::ffff:10.1.2.3", "reviewer", "Api.Prod.svc.cluster.local."]
    others = ["example.com", "localhost.example.com", "203.0.113.7", "3405803783", "0xcb007107", ""]
    assert [host for host in ours + others if host in Peers()] == ours


def test_the_last_entry_that_fits_a_host_decides():
    peers = Peers.of(["-*, *.example.com 203.0.113.0/24", "-www.example.com"])
    hosts = ["agents.example.com", "203.0.113.7", "www.example.com", "reviewer", "127.0.0.1"]
    assert [host for host in hosts if host in peers] == hosts[:2]


def test_peers_come_from_the_environment_and_from_init(monkeypatch):
    monkeypatch.setenv("LOOPSTOP_PEERS", "*.example.com")
    loopstop.init(peers=["-vault.internal"])
    with listening() as (proxy, heard), loopstop.session():
        for host in ("agents.example.com", "vault.internal"):
            requests.get(f"http://{host}/", proxies={"http": proxy}, timeout=60)
    assert ["baggage" in headers for headers in heard] == [True, False]
    with pytest.raises(ValueError, match="a peer must look like"):
        loopstop.init(peers=["https://agents.example.com"])


def test_model_endpoints_and_our_own_server_get_nothing():
    with listening() as (url, heard), listening() as (server, heard_by_server):
        loopstop.init(url=server)
        with loopstop.session():
            OpenAI(base_url=url, api_key="none").models.with_raw_response.list()
            for address in (f"{url}/v1/chat/completions", server):
                requests.get(address, timeout=60)
        loopstop.init()
    assert len(heard) == 2
    assert {headers["baggage"] for headers in heard + heard_by_server} == {None}


def test_a_plain_tool_carries_a_loop_that_has_no_block_and_a_later_request_does_not(scripted, agent, calls):
    with listening() as (url, heard):
        agent(
            scripted([call("delegate"), say("Done.")]), tool=lambda: requests.get(url, timeout=60).text
        ).ask()
        requests.get(url, timeout=60)
    (session,) = calls()
    assert heard[0]["baggage"].startswith(f"loopstop.session.id={session},")
    assert heard[1]["baggage"] is None


def test_a_request_after_a_caught_kill_is_not_the_killed_loops(scripted, agent):
    @loopstop.tool
    def search():
        return "No results."

    with listening() as (url, heard):
        with pytest.raises(loopstop.AgentKilled):
            agent(scripted([Reply(calls=[Call("search")] * 12)]), tool=search).ask()
        requests.get(url, timeout=60)
    assert heard[0]["baggage"] is None


def headers_of(session):
    with loopstop.session(session):
        return loopstop.context_headers()


def test_what_the_hosts_instrumentation_passes_on_is_renewed_for_peers_and_kept_from_strangers():
    received = W3CBaggagePropagator().extract({"baggage": "a=b," + headers_of("theirs")["baggage"]})
    passed_on, token = {}, context.attach(received)
    W3CBaggagePropagator().inject(passed_on)
    with listening() as (proxy, heard), loopstop.session("ours"):
        for host in ("reviewer", "www.example.com"):
            requests.get(f"http://{host}/", headers=passed_on, proxies={"http": proxy}, timeout=60)
    context.detach(token)
    assert heard[0]["baggage"].startswith("a=b,loopstop.session.id=ours,")
    assert ("theirs" in heard[0]["baggage"], heard[1]["baggage"]) == (False, "a=b")


def test_headers_that_the_host_sends_on_purpose_go_anywhere_unchanged():
    headers = headers_of("theirs")
    with listening() as (proxy, heard), loopstop.session("ours"):
        requests.get("http://www.example.com/", headers=headers, proxies={"http": proxy}, timeout=60)
    assert heard[0]["baggage"] == headers["baggage"]


def test_ours_gives_way_where_the_baggage_would_be_too_long():
    theirs = "a=" + "b" * 7990
    with listening() as (url, heard), loopstop.session():
        requests.get(url, headers={"baggage": theirs}, timeout=60)
    assert heard[0]["baggage"] == theirs


@contextlib.contextmanager
def fastapi_serving(respond):
    app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False})
    app.get("/")(lambda: respond())
    with serving(app) as url:
        yield url


SERVERS = {"http.server": lambda respond: answering(lambda _: respond()), "fastapi": fastapi_serving}


@pytest.fixture(params=SERVERS)
def serve(request):
    return SERVERS[request.param]


def session_here():
    with loopstop.session() as session:
        return session.id


def ask(url, headers=None):
    return requests.get(url, headers=headers, timeout=60).text.strip('"')


def test_a_handler_works_in_its_callers_session_and_never_in_the_one_that_started_the_server(serve):
    stranger = {"baggage": "a=b"}
    with loopstop.session("starter"), serve(session_here) as url:
        with loopstop.session("caller"):
            assert ask(url) == "caller"
        loopstop.init(peers=["-*"])
        assert ask(url, stranger) not in ("caller", "starter")


def test_a_session_that_the_hosts_middleware_opens_holds_in_a_plain_starlette_app_and_one_mounted_in_it():
    inner = Starlette(routes=[Route("/", lambda request: PlainTextResponse(session_here()))])

    async def named(scope, receive, send):
        async with loopstop.session("named"):
            await inner(scope, receive, send)

    with serving(Starlette(routes=[Mount("/", named)])) as url:
        assert ask(url) == "named"


def test_a_handler_passes_its_conversation_on_though_no_tool_was_asked_for(serve, greet, calls):
    with listening() as (onward, heard), serve(lambda: greet() + ask(onward)) as url:
        ask(url)
    (session,) = calls()
    assert heard[0]["baggage"].startswith(f"loopstop.session.id={session},")


@pytest.mark.parametrize("sign", ["X-Forwarded-For", "Forwarded", "Via", "Origin"])
def test_with_no_token_a_request_that_was_passed_on_joins_nothing(serve, sign):
    with serve(session_here) as url:
        assert ask(url, headers_of("ours") | {sign: "10.0.0.1"}) != "ours"


def test_with_no_token_a_caller_that_is_no_peer_joins_nothing(serve):
    loopstop.init(peers=["-127.0.0.1"])
    with serve(session_here) as url:
        assert ask(url, headers_of("ours")) != "ours"


def test_with_a_token_only_the_signature_counts(serve):
    unsigned = headers_of("ours")
    loopstop.init(token="another")
    missigned = headers_of("ours")
    loopstop.init(token="shared")
    signed = headers_of("mine")
    altered = {"baggage": signed["baggage"].replace("=mine", "=ours")}
    with serve(session_here) as url:
        assert ask(url, signed | {"X-Forwarded-For": "203.0.113.7"}) == "mine"
        assert "ours" not in [ask(url, headers) for headers in (unsigned, missigned, altered)]


def test_bad_and_huge_headers_do_no_harm(serve, greet):
    ours = "loopstop.session.id=s,loopstop.run.id=r,"
    values = [
        ",;=,%,loopstop.session.id",
        "loopstop.session.id=%ff%00%ed%a0%80,loopstop.agent.depth=-1e9",
        ours + "loopstop.agent.path=" + "%5B" * 2500,
        ours + "loopstop.agent.path=[null]" + ",loopstop.kill={}",
        ours + "a=" + "b" * 30_000,
    ]
    with serve(greet) as url:
        assert {ask(url, {"baggage": value, "traceparent": "00-zz"}) for value in values} == {"Hello."}


def test_a_kill_in_a_handler_stops_the_caller_too_and_the_server_goes_on(serve, greeter, greet, agent):
    def stubborn():
        looping = agent(greeter)
        looping.messages.append({"role": "user", "content": "Find it."})
        while True:
            with contextlib.suppress(Exception):
                looping.go_on()

    @loopstop.tool
    def delegate():
        with contextlib.suppress(requests.ConnectionError):
            ask(url)
        return greet()

    jobs = [greet, stubborn]
    with serve(lambda: jobs.pop()()) as url:
        with loopstop.session("doomed"):
            assert delegate() == "killed in doomed"
        assert ask(url) == "Hello."
