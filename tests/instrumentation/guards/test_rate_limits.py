import asyncio
import contextlib
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import loopstop
from loopstop.testing import call, say

HOUR = 3600


def refusals(function, times):
    refused = 0
    for number in range(times):
        try:
            function(number)
        except loopstop.RateLimited:
            refused += 1
    return refused


def test_a_call_over_the_limit_raises_with_the_time_to_back_off():
    search = loopstop.tool(name="search", max_calls=2, per_seconds=HOUR, on_limit="raise")(str)
    assert [search(1), search(2)] == ["1", "2"]
    with pytest.raises(loopstop.RateLimited, match=r"search is rate limited. Back off for 3") as caught:
        search(3)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert HOUR - 180 < copy.retry_after <= HOUR
    assert (copy.tool, isinstance(copy, loopstop.AgentKilled)) == ("search", False)


def test_a_limit_holds_across_threads_and_sessions():
    search = loopstop.tool(name="search", max_calls=10, per_seconds=HOUR, on_limit="raise")(lambda n: n)

    def work(_):
        with loopstop.session():
            return refusals(search, 10)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(4))) == 30


def test_a_call_waits_for_its_turn(under):
    report = under("tools.clock.rate_limit = { calls = 2, seconds = 0.1 }")
    clock, began = loopstop.tool(name="clock")(lambda n: time.monotonic()), time.monotonic()
    with loopstop.session():
        times = [clock(n) for n in range(5)]
    assert times[4] - began >= 0.2
    assert (report().tool_calls, report().interventions.calls_refused) == (5, 0)


@pytest.mark.parametrize(
    ("policy", "own", "refused"),
    [
        ("rate_limit = {{ {} }}", None, 4),
        ("rate_limit = {{ {} }}", 3, 2),
        ("tools.search.rate_limit = {{ {} }}", 3, 4),
        ("tools.other.rate_limit = {{ {} }}", None, 0),
        ('tools.search.rate_limit.calls = "off"', 3, 0),
        ('mode = "observe"\ntools.search.rate_limit = {{ {} }}', None, 0),
        ('mode = "observe"\ntools.search.rate_limit = {{ {} }}', 3, 2),
    ],
)
def test_a_limit_that_names_the_tool_beats_its_own_which_beats_a_general_one(under, policy, own, refused):
    under(policy.format('calls = 1, seconds = 3600, action = "raise"'))
    limit = {"max_calls": own, "per_seconds": HOUR, "on_limit": "raise"} if own else {}
    assert refusals(loopstop.tool(name="search", **limit)(lambda n: n), 5) == refused


def test_an_async_wait_leaves_the_loop_free_and_a_kill_ends_it(under):
    report, ran = under(), []

    @loopstop.tool(max_calls=1, per_seconds=HOUR)
    async def fetch(page):
        ran.append(page)

    async def spin():
        same = loopstop.tool(lambda: "same")
        with contextlib.suppress(loopstop.AgentKilled):
            [same() for _ in range(9)]

    async def work():
        async with loopstop.session():
            await fetch(1)
            await asyncio.gather(fetch(2), spin())

    with pytest.raises(loopstop.AgentKilled, match="ran 5 times"):
        asyncio.run(work())
    assert (ran, report().tool_calls) == ([1], 6)


def test_an_operators_order_ends_a_wait(server, session_id):
    loopstop.init(url=server.url, service="tests")
    ran = []
    fetch = loopstop.tool(name="fetch", max_calls=1, per_seconds=HOUR)(lambda page: ran.append(page))
    with loopstop.session(session_id):
        fetch(1)
        order = threading.Timer(0.1, lambda: server.kill(session=session_id))
        order.start()
        with pytest.raises(loopstop.AgentKilled):
            fetch(2)
    order.join()
    assert ran == [1]


def test_a_sync_tool_raises_where_its_wait_would_block_an_event_loop():
    search = loopstop.tool(name="search", max_calls=1, per_seconds=HOUR)(lambda n: n)

    async def work():
        return refusals(search, 3)

    assert asyncio.run(work()) == 2


@pytest.mark.parametrize("on_limit", ["wait", "raise"])
def test_the_time_that_a_limit_imposes_is_not_patience(under, on_limit):
    report = under("pacing.seconds = 0.15")
    status = loopstop.tool(name="status", max_calls=1, per_seconds=0.2, on_limit=on_limit)(lambda: "stuck")

    def poll():
        for _ in range(30):
            try:
                status()
            except loopstop.RateLimited as limited:
                time.sleep(limited.retry_after)

    with pytest.raises(loopstop.AgentKilled, match="status ran"), loopstop.session():
        poll()
    assert report().findings[0].detector == "repeat"


def test_a_tool_that_polls_may_be_paced_by_its_limit_until_its_allowance_ends(under):
    under("pacing.allowance_seconds = 0.3\ntools.status.polls = true")
    status = loopstop.tool(name="status", max_calls=1, per_seconds=0.05)(lambda: "stuck")
    began = time.monotonic()
    with pytest.raises(loopstop.AgentKilled, match="status ran"), loopstop.session():
        [status() for _ in range(30)]
    assert time.monotonic() - began >= 0.3


def telling_the_model(tool):
    def run(**arguments):
        try:
            return tool(**arguments)
        except loopstop.RateLimited as limited:
            return f"Error: {limited}"

    return run


@pytest.mark.parametrize("preset", ["default", "strict", "tight"])
def test_refusals_are_no_repeats_and_no_failures(under, scripted, agent, preset):
    report = under(f'extends = "{preset}"')
    search = loopstop.tool(name="search", max_calls=1, per_seconds=HOUR, on_limit="raise")(lambda q: q)
    model = scripted([call("search", q="a"), *[call("search", q="b")] * 7, say("Later, then.")])
    assert agent(model, tool=telling_the_model(search)).ask() == "Later, then."
    assert (report().verdict, report().tool_calls, report().interventions.calls_refused) == ("ok", 1, 7)


def test_a_model_that_never_backs_off_is_stopped_in_the_end(under, scripted, agent):
    report = under()
    search = loopstop.tool(name="search", max_calls=1, per_seconds=HOUR, on_limit="raise")(lambda q: q)
    model = scripted(lambda request: call("search", q=str(request.step)))
    with pytest.raises(loopstop.AgentKilled, match="refused 20 tries in a row"):
        agent(model, tool=telling_the_model(search)).ask()
    assert report().findings[0].detector == "refusals"


def test_code_that_spins_on_a_refusal_is_stopped_and_code_that_pauses_or_moves_on_is_not(under):
    under("detectors.refusals.times = 4")
    search = loopstop.tool(name="search", max_calls=1, per_seconds=HOUR, on_limit="raise")(lambda n: n)
    with loopstop.session():
        assert refusals(search, 30) == 29
        assert refusals(lambda _: time.sleep(0.011) or search(0), 8) == 8
        with pytest.raises(loopstop.AgentKilled, match="did not back off"):
            refusals(lambda _: search(0), 1000)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ({"max_calls": 0}, "max_calls must be"),
        ({"max_calls": 1, "per_seconds": float("nan")}, "per_seconds must be"),
        ({"max_calls": 1, "on_limit": "drop"}, "on_limit must be"),
        ({"per_seconds": 1}, "need max_calls"),
        ({"shared": True}, "needs max_calls"),
        ({"max_calls": 1, "shared": "no"}, "shared must be"),
    ],
)
def test_a_limit_that_cannot_work_is_refused_at_once(limit, cause):
    with pytest.raises(ValueError, match=cause):
        loopstop.tool(**limit)
