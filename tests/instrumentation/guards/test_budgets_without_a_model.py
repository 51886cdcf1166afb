import asyncio
import pickle
import time

import pytest

import loopstop


def read_pages(ran, pages=20, names=("read",)):
    for page in range(pages):
        loopstop.tool(name=names[page % len(names)])(lambda page: ran.append(page) or f"page {page}")(page)


@pytest.mark.parametrize("privacy", ["mask", "hash"])
@pytest.mark.parametrize(
    ("policy", "limit"),
    [
        ("budgets.run.tool_calls = 4", "tool_calls"),
        ("budgets.session.tool_calls = 4", "tool_calls"),
        ("tools.read.budgets.run.tool_calls = 4", "tool_calls"),
        ("budgets.run.same_tool = 4", "same_tool"),
    ],
)
def test_the_call_past_a_budget_does_not_run(under, policy, limit, privacy):
    report, ran = under(policy, privacy=privacy), []
    with pytest.raises(loopstop.BudgetExceeded, match="budget of 4") as caught, loopstop.session():
        read_pages(ran)
    assert (len(ran), caught.value.limit) == (4, limit)
    assert (report().tool_calls, report().findings[0].detector) == (4, f"budget_{limit}")


def test_a_budget_may_be_used_to_the_last_call(under):
    report, ran = under("budgets.run = { tool_calls = 4, same_tool = 1 }"), []
    with loopstop.session():
        read_pages(ran, 4, names=("read", "check"))
    assert report().verdict == "ok"


def test_calls_in_parallel_cannot_all_slip_under_a_budget(under):
    report, ran = under("budgets.run.tool_calls = 4"), []

    @loopstop.tool
    async def fetch(page):
        ran.append(page)
        await asyncio.Event().wait()

    async def work():
        async with loopstop.session(), asyncio.TaskGroup() as group:
            for page in range(10):
                group.create_task(fetch(page))

    with pytest.raises(loopstop.BudgetExceeded):
        asyncio.run(work())
    assert (len(ran), report().verdict) == (4, "kill")


def test_an_agent_too_deep_runs_no_tool(under):
    report, ran = under("budgets.run.depth = 1"), []
    with loopstop.session(agent="lead"), loopstop.session(agent="helper"):
        read_pages(ran, 1)
        with pytest.raises(loopstop.BudgetExceeded) as caught, loopstop.session(agent="third"):
            read_pages(ran, 1)
    assert (len(ran), caught.value.limit, report().verdict) == (1, "depth", "kill")


def test_no_call_starts_once_the_time_is_up(under):
    report, ran = under("budgets.run.seconds = 0.05"), []
    with loopstop.session():
        read_pages(ran, 1)
        time.sleep(0.06)
        with pytest.raises(loopstop.BudgetExceeded) as caught:
            read_pages(ran, 1)
    assert (len(ran), caught.value.limit, report().verdict) == (1, "seconds", "kill")


@pytest.mark.parametrize("lenient", ['mode = "observe"', 'budgets.action = "warn"'])
def test_a_budget_that_is_not_enforced_holds_nothing_back(under, lenient):
    report, ran = under(f"{lenient}\nbudgets.run.tool_calls = 4"), []
    with loopstop.session():
        read_pages(ran)
    assert (len(ran), report().tool_calls, len(report().findings)) == (20, 20, 1)


def test_budget_exceeded_is_a_kill_that_survives_pickling(under):
    under("budgets.run.tool_calls = 1")
    with pytest.raises(loopstop.AgentKilled) as caught, loopstop.session("s1"):
        read_pages([])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.limit, copy.session_id) == (loopstop.BudgetExceeded, "tool_calls", "s1")
    assert (str(copy), copy.finding) == (str(caught.value), caught.value.finding)


def test_a_loop_is_no_budget():
    same = loopstop.tool(lambda: "same")
    with pytest.raises(loopstop.AgentKilled) as caught, loopstop.session():
        [same() for _ in range(9)]
    assert type(caught.value) is loopstop.AgentKilled


def test_the_server_finds_the_same_and_counts_only_the_calls_that_ran(own_server, tmp_path, session_id):
    (policy := tmp_path / "policy.toml").write_text("budgets.run.tool_calls = 4")
    server = own_server("--policy", str(policy))
    loopstop.init(url=server.url, policy=policy, service="tests")
    with pytest.raises(loopstop.BudgetExceeded) as caught, loopstop.session(session_id):
        read_pages([])
    loopstop.init(service="tests")
    report = server.get(f"/sessions/{session_id}")
    assert (report["tool_calls"], [one["id"] for one in report["findings"]]) == (4, [caught.value.finding.id])
