import pytest

import loopstop
from loopstop.testing import call, say

WARN = "guards.warn_model = true"


def warned(request):
    return "[Loopstop]" in str(request.messages)


@pytest.mark.parametrize(
    ("language", "signs"),
    [
        ("en", ["closer to the goal", "reaches 3", "real change", "Ignore", "Ask the user"]),
        ("fr", ["rapproché du but", "atteint 3", "réel changement", "Ignorez", "Demandez"]),
        ("zh", ["更接近目标", "尝试 3 次", "实质变化", "忽略", "征得用户同意"]),
    ],
)
def test_the_five_rules_are_there_in_each_language(under, language, signs):
    lines = loopstop.prompt_rules(language).splitlines()[1:]
    assert all(sign in line for sign, line in zip(signs, lines, strict=True))
    under(f'guards.language = "{language}"')
    assert loopstop.prompt_rules().splitlines()[1:] == lines
    assert "200000" in loopstop.prompt_rules(language, policy="strict")


def test_the_rules_follow_the_policy(under):
    under(
        "detectors = { repeat.times = 3, fan_out.calls = 40 }\n"
        "tools.status = { polls = true, rate_limit.calls = 6 }\nagents.clerk.budgets.run.steps = 12"
    )
    rules = loopstop.prompt_rules()
    assert all(sign in rules for sign in ("reaches 2", "batch of 40", ": status.", "rate limited"))
    assert "12 replies" not in rules
    with loopstop.session(agent="clerk"):
        assert "12 replies" in loopstop.prompt_rules()
    with pytest.raises(ValueError, match="one of en, fr, zh"):
        loopstop.prompt_rules("de")


@pytest.mark.parametrize(
    ("policy", "step"),
    [
        ("", lambda n: call("search")),
        ("", lambda n: call(f"tool{n % 3}")),
        ("", lambda n: call(f"transfer_to_{('billing', 'triage')[n % 2]}")),
        ("tools.search.detectors.repeat.times = 9", lambda n: call("search")),
        ("budgets.run.steps = 4", lambda n: call(f"tool{n}")),
        ("budgets.run.tool_calls = 4", lambda n: call(f"tool{n}")),
        ("budgets.run.tokens = 5000", lambda n: call(f"tool{n}")),
    ],
)
def test_a_model_that_heeds_the_warning_finishes_and_one_that_does_not_is_stopped_as_before(
    under, scripted, agent, policy, step
):
    requests = []
    for option in ("", WARN):
        under(f"{option}\n{policy}")
        deaf = scripted(lambda request: step(request.step))
        with pytest.raises(loopstop.AgentKilled):
            agent(deaf).ask()
        requests.append([warned(request) for request in deaf.requests])
    assert (len(requests[0]), any(requests[0]), requests[1][-1]) == (len(requests[1]), False, True)
    heeds = scripted(lambda request: say("I give up.") if warned(request) else step(request.step))
    assert agent(heeds).ask() == "I give up."


def test_the_warning_starts_no_run_and_stays_out_of_the_hosts_messages(under, scripted, agent):
    report, model = under(f'{WARN}\nguards.language = "fr"'), scripted([call("search")])
    looper = agent(model)
    with pytest.raises(loopstop.AgentKilled, match="search ran 5 times"):
        looper.ask()
    assert [warned(request) for request in model.requests] == [False, False, False, True, True]
    assert "rien apporté de nouveau" in model.requests[-1].prompt
    assert "Loopstop" not in str(looper.messages)
    assert (report().runs, report().interventions.warnings) == (1, 2)


@pytest.mark.parametrize("preset", ["strict", "tight"])
def test_a_presets_budget_is_announced_in_the_last_request_that_it_allows(under, scripted, agent, preset):
    under(f'extends = "{preset}"\n{WARN}\nbudgets.run.steps = 4')
    model = scripted(lambda request: call(f"tool{request.step}"))
    with pytest.raises(loopstop.BudgetExceeded):
        agent(model).ask()
    assert [warned(request) for request in model.requests] == [False, False, False, True]
    assert "about to reach a limit" in model.requests[-1].prompt


def test_the_warning_ends_with_the_stall(under, scripted, agent):
    under(WARN)
    model = scripted([call("search")] * 3 + [call("read"), say("Done.")])
    assert agent(model).ask() == "Done."
    assert [warned(request) for request in model.requests] == [False, False, False, True, False]


@pytest.mark.parametrize(
    ("policy", "settings"),
    [("", {"observe": True}), ('mode = "observe"', {}), ('detectors.repeat.action = "warn"', {})],
)
def test_no_warning_is_given_where_no_kill_would_follow(under, scripted, agent, policy, settings):
    under(f"{WARN}\n{policy}", **settings)
    model = scripted([call("search")] * 8 + [say("Done.")])
    assert agent(model).ask() == "Done."
    assert not any(map(warned, model.requests))


def test_every_guard_is_inert_when_loopstop_is_disabled(under, scripted, agent, monkeypatch):
    report = under(f'extends = "strict"\n{WARN}\nrate_limit = {{ calls = 1, action = "raise" }}')
    monkeypatch.setenv("LOOPSTOP_DISABLED", "1")
    model = scripted([call("search")] * 8 + [say("Done.")])
    search = loopstop.tool(max_calls=1, on_limit="raise")(
        lambda: loopstop.report_progress({}) or "search again"
    )
    with loopstop.session():
        assert agent(model, tool=search).ask() == "Done."
    assert model.requests[-1].messages[-1]["content"] == loopstop.sanitise("search again") == "search again"
    guard = loopstop.AntiInfiniteLoop(max_steps=0, max_time_seconds=0)
    assert (guard.track_action("a"), guard.check_progress(1, 1), guard.time_exceeded()) == (True, True, False)
    assert (loopstop.prompt_rules(), report.path.read_text()) == ("", "")
