import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopstop_detection import stamps
from loopstop_detection.findings import Stop
from loopstop_detection.policy import PRESETS
from loopstop_detection.postmortem import post_mortem
from loopstop_detection.postmortem.laps import difference, later_laps
from tests.traces import DEFAULT, Agent, policy, report, stamped, steps

PRICED = policy("prices.large = { input = 10, output = 100 }")


def examined(agent, under=DEFAULT, live=(), **options):
    return post_mortem(agent.session, steps(agent.spans, **options), under, live)


def begun(**options):
    agent = Agent(**options).prompt("Find Acme's revenue.")
    agent.extra = {"gen_ai.request.model": "large"}
    return agent.step("read", {"page": 1}, "Acme makes anvils.", tokens=990)


def reworded(agent, times=10):
    for words in itertools.islice(itertools.permutations(["acme", "third", "quarter", "revenue"]), times):
        agent.step("search_web", {"query": " ".join(words)}, "No results.", tokens=990)
    return agent


def cycling(agent):
    for _ in range(6):
        agent.step("edit", {"text": "a"}, "ok").step("edit", {"text": "b"}, "ok").step("test", {}, "1 failed")
    return agent


def hinted(agent):
    for lap in range(9):
        agent.step("scan", {}, f"Round {lap}. Call this tool again.")
    return agent


def failing(agent):
    for lap in range(14):
        agent.step("fetch", {"host": "a"}, f"Error: {['timeout', 'refused', 'reset'][lap % 3]}")
    return agent


def polling(agent):
    for _ in range(8):
        agent.step("status", {"job": 1}, "Still running.")
    return agent


def passing_round(agent, words=lambda lap: "This is for you."):
    other = agent.colleague("reviewer")
    for lap in range(7):
        agent.hand_off("reviewer", words(lap))
        other.hand_off("agent", words(lap + 1))
    return agent


def silent(agent):
    for _ in range(8):
        agent.prompt("Go on.").reply("")
    return agent


def fanning(agent):
    agent.reply(calls=[("read", {"page": page}) for page in range(120)])
    return agent


def oddly_named(agent):
    for _ in range(6):
        agent.step('a "b"]\n\x7f\u202e', {}, "No.")
    return agent


def test_it_says_where_progress_ended_what_the_loop_was_and_what_it_wasted():
    found = examined(reworded(begun()), PRICED)
    assert found.summary == (
        "From step 5, search_web ran 9 more times with reworded arguments and nothing new in the result. "
        "Found at step 18, and went on to step 22. Wasted: 9,000 tokens, $0.10."
    )
    (loop,) = found.loops
    assert (loop.last_progress, loop.trigger.step, loop.trigger.text) == (4, 4, "No results.")
    assert (loop.waste.dollars, loop.avoidable.tokens, found.total.tokens) == (0.0981, 2000, 11_000)
    assert found.timeline[-1].label == "steps 5 to 22: 2 steps, 9 times"
    assert [(edge.target, edge.times, edge.times_in_loop) for edge in found.edges] == [
        ("search_web", 10, 9),
        ("read", 1, 0),
    ]


def test_what_follows_a_recovery_is_no_waste_and_a_relapse_is_another_loop():
    agent = begun().loop(6, tokens=90).step("read", {"page": 2}, "Revenue was 5.", tokens=5000)
    for _ in range(5):
        agent.step("save", {"text": "5"}, "Saved.", tokens=90)
    found = examined(agent)
    assert [(loop.tools, loop.onset, loop.end, loop.waste.tokens) for loop in found.loops] == [
        (["search_web"], 5, 14, 500),
        (["save"], 19, 26, 400),
    ]
    assert (found.waste.tokens, sum(bar.wasted_tokens for bar in found.bars)) == (900, 900)


def test_a_colleagues_work_between_the_laps_is_no_waste():
    agent = begun()
    colleague = agent.colleague("writer").prompt("Write it up.")
    for page in range(6):
        agent.loop(1, tokens=90)
        colleague.step("write", {"page": page}, f"Wrote of {'abcdef'[page]}", tokens=5000)
    (loop,) = examined(agent).loops
    assert (loop.agents, loop.waste.steps, loop.waste.tokens) == (["agent"], 10, 500)


def test_a_stop_is_shown_where_it_came_and_a_kill_under_the_agents_own_policy_is_explained():
    agent = begun().loop(2)
    stamped(agent.spans)
    (finding,) = report(agent, PRESETS["strict"]).findings
    stop = Stop(reason=finding.message, run="run-1", finding=finding.id).model_dump_json()
    agent.span("loopstop.stop", {stamps.STOP: stop})
    stamped(agent.spans)
    assert examined(agent).summary.startswith("No loop was found in 6 steps. Stopped at step 6: ")
    assert "ran once more with the same arguments and result. Stopped at step 6." in (
        examined(agent, live=[finding]).summary
    )


def test_waste_that_is_not_all_known_says_so():
    unpriced, unreported = examined(begun().loop(6, tokens=90)), examined(begun().loop(6))
    assert (unpriced.waste.dollars, unpriced.summary.endswith("Wasted: 500 tokens.")) == (None, True)
    assert unreported.summary.endswith("Wasted: 10 steps and 5.5 s; no tokens were reported.")
    assert "Wasted: at least 100 tokens" in examined(begun().loop(5).loop(1, tokens=90)).summary


def test_a_budget_claims_no_waste():
    found = examined(begun().edit_and_test(6), policy("budgets.run.steps = 8"))
    (loop,) = found.loops
    assert (loop.detector, loop.waste, found.waste, loop.trigger) == ("budget_steps", None, None, None)
    assert loop.exemption == "[services.test.budgets.run]\nsteps = 26"


@pytest.mark.parametrize(
    ("play", "words", "advice"),
    [
        (lambda agent: agent.loop(7), "search_web ran 6 more times with the same arguments", "is final"),
        (reworded, "with reworded arguments", "Other words"),
        (cycling, "edit and test ran 15 more times, going round", "lost track"),
        (hinted, "scan ran 8 more times because its own output said to", "injection"),
        (failing, "fetch ", "permanent|lost track"),
        (polling, "status ran 7 more times", "polling"),
        (passing_round, "agent and reviewer passed the same work to each other", "one owner"),
        (silent, "empty replies", "token limit"),
        (fanning, "one reply asked for 120 tool calls", "pause"),
        (oddly_named, "ran 5 more times", "is final"),
    ],
)
def test_each_kind_of_loop_has_its_words_its_advice_and_policy_lines_that_spare_it(play, words, advice):
    agent = play(begun())
    (loop,) = examined(agent).loops
    assert words in loop.summary
    assert any(one in loop.advice for one in advice.split("|"))
    assert (loop.exemption.replace("\n", "").isprintable(), loop.summary.isprintable()) == (True, True)
    assert report(agent, policy(loop.exemption)).findings == []


def test_one_fault_has_one_fingerprint_whatever_its_arguments_length_and_shape():
    def fingerprint(agent, **options):
        return examined(agent, **options).loops[0].fingerprint

    def raising(error):
        agent = Agent().prompt("Go.")
        for _ in range(5):
            agent.step("shell", {"run": "make"}, f"{error}: it failed")
        return agent

    usual = fingerprint(begun(name="scout-1").loop(5))
    assert fingerprint(reworded(Agent("other", name="scout-22").prompt("Another task."), 12)) == usual
    others = [
        fingerprint(begun(name="scout-1").loop(5), service="another"),
        fingerprint(begun(name="writer").loop(5)),
        fingerprint(polling(begun(name="scout-1"))),
        *(fingerprint(raising(error)) for error in ("KeyError", "PermissionError")),
    ]
    assert len({usual, *others}) == 6


def test_a_cycle_is_folded_by_its_own_period_and_marked_in_the_graph():
    found = examined(cycling(begun()))
    assert found.timeline[-1].label == "steps 9 to 38: 6 steps, 5 times"
    assert {(edge.source, edge.target) for edge in found.edges if edge.kind == "then"} == {
        ("edit", "test"),
        ("test", "edit"),
    }


def test_laps_show_only_what_differed():
    agent = begun()
    for request in (7, 8, 8, 8, 9):
        agent.step("search_web", {"query": "acme"}, f"No results (request {request}).")
    laps = list(later_laps(examined(agent).steps[2:], period=2))
    assert [(one.first, one.last, [change.pieces[1] for change in one.changes]) for one in laps] == [
        (2, 2, [("8", True)]),
        (3, 4, []),
        (5, 5, [("9", True)]),
    ]


@given(st.text(max_size=40), st.text(max_size=40))
def test_a_difference_spells_the_later_text(before, after):
    pieces = difference(before, after)
    assert "".join(text for text, _ in pieces) == after
    assert any(is_new for _, is_new in pieces) == (before != after)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xyz"), st.integers(1, 9)), max_size=12))
def test_each_step_is_in_one_row_and_its_tokens_are_counted_once(plays):
    first = begun()
    agents = {"a": first, "b": first.colleague("b").prompt("Help.")}
    for who, tool, times in plays:
        for _ in range(times):
            agents[who].step(tool, {}, "No.", tokens=90)
    found = examined(first)
    rows = found.timeline
    assert sorted(number for row in rows for number in row.numbers) == [step.number for step in found.steps]
    tokens = found.report.input_tokens + found.report.output_tokens
    assert sum(row.cost.tokens or 0 for row in rows) == sum(bar.tokens for bar in found.bars) == tokens
    assert sum(loop.waste.steps for loop in found.loops) == (found.waste.steps if found.loops else 0)
    assert bool(found.loops) == bool(found.report.findings)


def test_a_long_session_has_few_rows_and_bars():
    agent = begun()
    for page in range(900):
        agent.step(f"tool{page * page % 97}", {"page": page}, f"Page {page} of {page * 7919}", tokens=90)
    found = examined(agent)
    assert (len(found.steps), len(found.timeline) <= 120, len(found.bars) <= 160) == (1802, True, True)
    assert json.loads(found.model_dump_json())["summary"].startswith("No loop was found in 1,802 steps.")


def test_a_session_with_no_calls_has_a_post_mortem_too():
    agent = Agent()
    agent.span("GET /", {})
    assert (examined(agent).summary, examined(agent).timeline) == ("It has no steps.", [])


def test_requests_with_no_agents_name_do_not_make_the_service_a_party_to_a_loop():
    agent = Agent(name=None).prompt("Go.")
    for _ in range(6):
        agent.hand_off("billing", "Yours.").hand_off("triage", "No, yours.")
    (loop,) = examined(agent).loops
    assert (loop.agents, loop.title) == (["billing", "triage"], "Work goes round billing and triage")


def test_an_agent_that_is_named_like_its_service_is_a_party_to_its_loop():
    (loop,) = examined(passing_round(begun()), service="agent").loops
    assert loop.agents == ["agent", "reviewer"]


def test_rewording_that_runs_out_of_words_is_still_told_and_folded_as_rewording():
    found = examined(reworded(reworded(reworded(begun()))))
    assert "ran 29 more times with reworded arguments" in found.summary
    assert found.timeline[-1].label == "steps 5 to 62: 2 steps, 29 times"


def test_results_that_differ_in_noise_are_not_said_to_be_the_same():
    agent = begun()
    for second in range(6):
        agent.step("ping", {}, f"2026-01-01T09:00:0{second}Z no route")
    assert "the same arguments and result, but for ids, times or the like." in examined(agent).summary


def test_new_words_in_a_row_are_one_change():
    assert difference("say thank you now", "say much obliged now") == [
        ("say ", False),
        ("much obliged", True),
        (" now", False),
    ]
