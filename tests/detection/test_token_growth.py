from tests.traces import Agent, report


def research(sizes):
    agent = Agent().prompt("Research it.")
    for page, tokens in enumerate(sizes):
        agent.step("fetch", {"page": page}, f"page {page}", tokens=tokens)
    return report(agent)


def test_a_context_that_keeps_growing_warns_once():
    made = research(range(1000, 101_000, 1000))
    (finding,) = made.findings
    assert (made.verdict, finding.detector, finding.after_llm_calls) == ("warn", "token_growth", 39)
    assert finding.message == (
        "input grew by about 1,000 tokens a call over 39 model calls, to 780,000 in all; "
        f"at that rate, as many calls again would take {sum(range(40_000, 79_000, 1000)):,} more"
    )


def test_compaction_is_no_fresh_start():
    assert research([*range(2000, 42_000, 2000)] * 3).verdict == "warn"


def test_a_short_run_and_a_large_level_context_are_spared():
    assert research(range(10_000, 200_000, 10_000)).verdict == "ok"
    assert research([100_000, 103_000] * 40).verdict == "ok"


def test_unknown_tokens_are_null_and_not_zero():
    made = research([None] * 3)
    assert (made.input_tokens, made.output_tokens) == (None, None)
