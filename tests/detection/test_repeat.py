import pytest

from loopstop_detection.policy import parse_policy
from tests.traces import Agent, report


@pytest.mark.parametrize("style", [{}, {"history": True}, {"plain": True}])
def test_the_fifth_same_call_is_a_kill_and_counts_cover_the_whole_run(style):
    agent = Agent(**style).prompt("Find it.").loop(12, tokens=100)
    agent.reply("I give up.", tokens=100)
    made = report(agent)
    assert (made.verdict, made.llm_calls, made.tool_calls, made.input_tokens) == ("kill", 13, 12, 1300)
    (finding,) = made.findings
    assert (finding.detector, finding.after_llm_calls, finding.after_tool_calls) == ("repeat", 5, 5)
    assert finding.message == "search_web ran 5 times with the same arguments and result"
    assert len(finding.steps) == 5


def test_four_same_calls_are_left_alone():
    assert report(Agent().prompt("Find it.").loop(4)).verdict == "ok"


def test_key_order_spacing_and_narration_do_not_hide_a_repeat():
    agent = Agent().prompt("Find it.")
    for lap in range(5):
        arguments = {"a": 1, "b": 2} if lap % 2 else {"b": 2, "a": 1}
        agent.step(
            "get", arguments, '{"x": 1, "y": 2}' if lap % 2 else '{"y":2,"x":1}', text=f"Thought {lap}"
        )
    assert report(agent).verdict == "kill"


def test_a_cycle_of_old_calls_is_a_repeat():
    agent = Agent().prompt("Read it.")
    for _ in range(6):
        agent.step("read", {"id": 1}, "See 2.").step("read", {"id": 2}, "See 1.")
    assert report(agent).verdict == "kill"


def test_tool_spans_with_no_model_spans_are_enough():
    agent = Agent()
    for _ in range(5):
        agent.tool("get", {}, "same")
    assert report(agent).verdict == "kill"


def test_rerunning_tests_after_each_edit_is_healthy():
    assert report(Agent().prompt("Fix it.").edit_and_test(20)).verdict == "ok"


def test_a_same_call_with_new_results_is_healthy_even_if_only_a_long_number_differs():
    agent = Agent().prompt("Drain it.")
    for lap in range(20):
        agent.step("next", {}, f'{{"id": {10**25 + lap}}}')
    assert report(agent).verdict == "ok"


def test_calls_from_one_reply_are_one_attempt():
    agent = Agent().prompt("Roll.")
    for call_id in agent.reply(calls=[("ping", {})] * 8):
        agent.tool("ping", {}, "pong", call_id)
    assert report(agent).verdict == "ok"


@pytest.mark.parametrize("result", [None, "__REDACTED__"])
def test_content_that_was_not_captured_is_never_a_repeat_and_the_report_says_so(result):
    agent = Agent().prompt("Find it.")
    for _ in range(20):
        agent.step("search", {"q": "x"}, result)
    made = report(agent)
    assert made.verdict == "ok"
    assert "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT" in made.notes[0]


@pytest.mark.parametrize("style", [{}, {"plain": True}])
def test_paced_polling_is_healthy_until_the_allowance_runs_out(style):
    agent = Agent(**style).prompt("Wait for it.").loop(55, seconds=60)
    assert report(agent).verdict == "ok"
    assert report(agent.loop(15, seconds=60)).verdict == "kill"


def test_a_slow_model_is_not_pacing():
    agent = Agent().prompt("Find it.")
    for _ in range(5):
        agent.tool("get", {}, "same", *agent.reply(calls=[("get", {})], seconds=30))
    assert report(agent).verdict == "kill"


def test_a_tool_that_the_policy_says_polls_is_spared():
    policy = parse_policy(b"[tools.search_web]\npolls = true")
    assert report(Agent().prompt("Find it.").loop(20), policy).verdict == "ok"


def test_a_hostile_tool_name_stays_text_in_the_message():
    agent = Agent().prompt("Go.")
    for _ in range(5):
        agent.step("\x1b[2Jwipe\n", {}, "same")
    assert report(agent).findings[0].message.startswith("\\x1b[2Jwipe\\n ran 5 times")
