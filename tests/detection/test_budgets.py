import genai_prices
import pytest

from tests.traces import Agent, found, played, policy, report


def work(times, tools=2):
    return [(f"tool{n % tools}", {"n": n}, f"news {n}") for n in range(times)]


@pytest.mark.parametrize(
    ("setting", "calls", "detector", "after", "message"),
    [
        ("steps = 4", work(9), "budget_steps", (4, 4), "the run used up its budget of 4 model calls"),
        (
            "tool_calls = 4",
            work(9),
            "budget_tool_calls",
            (5, 4),
            "the run used up its budget of 4 tool calls",
        ),
        ("tokens = 400", work(9), "budget_tokens", (4, 3), "the run used up its budget of 400 tokens"),
        ("seconds = 4", work(9), "budget_seconds", (4, 3), "the run used up its budget of 4 seconds"),
        (
            "same_tool = 4",
            work(9, 1),
            "budget_same_tool",
            (5, 4),
            "tool0 used up its budget of 4 uses in a row",
        ),
        (
            "retries = 3",
            [("get", {"n": n}, "Error: no") for n in range(9)],
            *("budget_retries", (4, 4), "4 tool calls in a row failed, which uses up 3 retries"),
        ),
    ],
)
def test_each_budget_stops_a_run_before_the_call_that_would_pass_it(setting, calls, detector, after, message):
    (finding,) = played(calls, policy(f"budgets.run.{setting}"), tokens=100).findings
    assert (finding.detector, finding.action, finding.message) == (detector, "kill", message)
    assert (finding.after_llm_calls, finding.after_tool_calls) == after


def test_a_run_that_uses_it_all_and_answers_is_spared():
    agent = Agent().prompt("Go.").step("a", {}, "1", tokens=100).step("b", {}, "2", tokens=100)
    agent.reply("Done.", tokens=5000)
    assert report(agent, policy("[budgets.run]\nsteps = 3\ntool_calls = 2\ntokens = 1000")).verdict == "ok"


def test_a_runs_budget_starts_afresh_and_a_sessions_does_not():
    agent = Agent()
    for n in range(6):
        agent.prompt(f"Question {n}").reply(f"Answer {n}")
    assert report(agent, policy("budgets.run.steps = 3")).verdict == "ok"
    (finding,) = report(agent, policy("budgets.session.steps = 3")).findings
    assert (finding.after_llm_calls, finding.runs) == (4, ())


def test_depth_counts_the_agents_that_wait_for_each_other():
    root = agent = Agent().prompt("Begin.")
    for depth in range(1, 8):
        agent.reply(calls=[("ask", {"task": f"Do the part at level {depth}."})])
        agent = agent.colleague(f"agent{depth}").prompt(f"Do the part at level {depth}.")
    (finding,) = report(root, policy("budgets.run.depth = 5")).findings
    assert finding.message == "delegation went 6 agents deep, past the budget of 5"


def priced(model, tokens, rules="", times=1, **usage):
    agent = Agent().prompt("Go.")
    agent.extra = {
        "gen_ai.request.model": model,
        **{f"gen_ai.usage.{k}.input_tokens": v for k, v in usage.items()},
    }
    for call in work(times):
        agent.step(*call, tokens=tokens)
    return report(agent, policy(rules))


@pytest.mark.parametrize("model", ["gpt-4o-2024-08-06", "claude-sonnet-4-5", "gemini-2.5-pro"])
@pytest.mark.parametrize("tokens", [10_000, 300_000])
def test_prices_are_the_tables_with_cached_tokens_and_tiers(model, tokens):
    made = priced(model, tokens, cache_read=6000, cache_write=1000)
    usage = genai_prices.Usage(
        input_tokens=tokens, output_tokens=10, cache_read_tokens=6000, cache_write_tokens=1000
    )
    listed = genai_prices.calc_price(usage, model, genai_request_timestamp=made.started_at)
    assert made.dollars == pytest.approx(float(listed.total_price), abs=1e-6)


def test_cached_tokens_that_an_emitter_left_out_of_the_input_are_added():
    assert priced("gpt-4o", 100, cache_read=5000).input_tokens == 5100


def test_an_unknown_price_is_unknown_until_the_policy_gives_one():
    budget = "budgets.run.dollars = 1\n"
    unknown = priced("in-house-2031-01", 100_000, budget, times=6)
    assert (unknown.verdict, unknown.dollars) == ("ok", None)
    assert "No price is known for in-house-2031-01" in unknown.notes[0]
    own = priced("in-house-2031-01", 100_000, budget + "prices.in-house = {input = 3, output = 0}", times=6)
    assert (found(own), own.dollars) == ([("budget_dollars", 3)], pytest.approx(1.8))


def test_a_listed_price_trips_the_dollar_budget_on_time():
    one_call = priced("gpt-4o", 50_000).dollars
    assert found(priced("gpt-4o", 50_000, f"budgets.run.dollars = {3.5 * one_call}", times=9)) == [
        ("budget_dollars", 3)
    ]


def test_with_no_content_budgets_still_apply_and_the_report_says_what_was_checked():
    agent = Agent()
    for _ in range(9):
        agent.span("chat", {"gen_ai.operation.name": "chat"}, 1)
        agent.tool("search", None, None)
    made = report(agent, policy("budgets.run.tool_calls = 5"))
    assert made.verdict == "kill"
    assert "only budgets and structure were checked" in made.notes[0]


def test_a_tool_or_an_agent_with_a_budget_of_its_own_counts_only_its_own_steps():
    calls = [*work(8), *(("pay", {"n": n}, "ok") for n in range(5))]
    (finding,) = played(calls, policy("tools.pay.budgets.run.tool_calls = 3")).findings
    assert (finding.after_tool_calls, finding.message) == (11, "tool pay used up its budget of 3 tool calls")
    assert found(played(calls, policy("budgets.run.steps = 3\nagents.agent.budgets.run.steps = 20"))) == []


def test_an_hour_of_patient_failures_is_within_the_default_budget_of_retries():
    assert found(played([("ping", {}, "Error: down")] * 350, seconds=10)) == []


def test_one_budget_does_not_hide_the_next():
    made = played(work(9), policy("[budgets.run]\nsteps = 2\ntokens = 600"), tokens=100)
    assert found(made) == [("budget_steps", 2), ("budget_tokens", 5)]


def test_a_chat_with_no_content_and_a_schedule_with_no_model_are_many_runs():
    chat, schedule = Agent(plain=True), Agent()
    for _ in range(30):
        chat.wait(86_400).span("chat", {"gen_ai.operation.name": "chat"}, 1)
        schedule.wait(86_400).new_trace().tool("check_inbox", {}, "empty")
    assert [(made.verdict, made.runs) for made in map(report, (chat, schedule))] == [("ok", 30)] * 2
