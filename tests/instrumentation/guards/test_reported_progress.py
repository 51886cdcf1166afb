import pytest

import loopstop
from loopstop.testing import call, say

TIGHT = 'extends = "tight"'
PATIENT = 'detectors.low_progress = { action = "kill", tries = 3 }'


@pytest.mark.parametrize("privacy", ["mask", "hash"])
@pytest.mark.parametrize("policy", ["", TIGHT])
@pytest.mark.parametrize("inside", [True, False])
def test_real_progress_spares_a_repeated_call(under, policy, privacy, inside):
    report, state = under(policy, privacy=privacy), {"table": "customers", "left": 9000}

    @loopstop.tool
    def delete_batch():
        state["left"] -= 1000
        if inside:
            loopstop.report_progress(state)
        return "Deleted."

    with loopstop.session():
        while state["left"]:
            delete_batch()
            if not inside:
                loopstop.report_progress(state)
    assert (report().verdict, report().tool_calls) == ("ok", 9)
    assert "customers" not in report.path.read_text()


def test_it_spares_an_undecorated_tool_that_says_to_call_again(under, scripted, agent):
    report, scores = under(), iter(range(99))

    def step():
        loopstop.report_progress(score=next(scores))
        return "Call me again."

    assert agent(scripted([call("step")] * 12 + [say("Done.")]), tool=step).ask() == "Done."
    assert report().verdict == "ok"


@pytest.mark.parametrize(
    "reported",
    [
        lambda n: {"state": {"rows": 7}},
        lambda n: {"state": {"rows": 7, "attempt": n}},
        lambda n: {"state": {"loss": 1 + n / 1000}},
        lambda n: {"score": n / 1000},
        lambda n: {"score": -n},
    ],
)
def test_a_report_of_next_to_nothing_spares_nothing(under, reported):
    report = under()
    work = loopstop.tool(lambda: loopstop.report_progress(**reported(next(laps))))
    laps = iter(range(99))
    with pytest.raises(loopstop.AgentKilled, match="ran 5 times"), loopstop.session():
        [work() for _ in range(20)]
    assert report().tool_calls == 5


@pytest.mark.parametrize("privacy", ["mask", "hash"])
def test_no_progress_stops_work_whose_every_call_looks_new(under, privacy):
    report, rewrite = under(PATIENT, privacy=privacy), loopstop.tool(lambda n: f"draft {n}")

    def work():
        for n, score in enumerate([0.2, 0.3, 0.35, 0.32, 0.41, 0.2, 0.45, 0.3, 0.9]):
            rewrite(n)
            loopstop.report_progress(score=score)

    with pytest.raises(loopstop.AgentKilled, match="reported progress of 0 over 3"), loopstop.session():
        work()
    assert (report().findings[0].detector, report().tool_calls) == ("low_progress", 8)


def test_repeated_calls_get_as_many_tries_as_reports_do(under):
    report, same = under(PATIENT), loopstop.tool(lambda: "same")
    with pytest.raises(loopstop.AgentKilled, match="made progress of 0"), loopstop.session():
        [same() for _ in range(9)]
    assert report().tool_calls == 4


def test_a_bare_number_is_a_score(under):
    under(TIGHT)
    with loopstop.session():
        loopstop.report_progress(0.9)
        with pytest.raises(loopstop.AgentKilled, match="reported progress of 0"):
            loopstop.report_progress(0.2)


def test_going_back_to_an_earlier_state_is_no_progress(under):
    under(TIGHT)
    with loopstop.session():
        loopstop.report_progress({"door": "open"})
        loopstop.report_progress({"door": "shut"})
        with pytest.raises(loopstop.AgentKilled, match="reported progress of 0"):
            loopstop.report_progress({"door": "open"})


def test_only_a_tools_last_report_counts_and_one_that_polls_may_have_no_news(under):
    report = under(f"{TIGHT}\ntools.status.polls = true")
    upload = loopstop.tool(lambda n: [loopstop.report_progress(score=n + i / 100) for i in range(50)] and n)
    status = loopstop.tool(name="status")(lambda: loopstop.report_progress(score=0))
    with loopstop.session():
        assert [upload(1), upload(2), status(), status(), upload(3)] == [1, 2, None, None, 3]
    assert report().verdict == "ok"


def test_a_new_task_is_measured_afresh(under, scripted, agent):
    report = under(TIGHT)
    model = scripted(lambda request: say("Done.") if request.step % 2 else call("work", task=request.prompt))
    worker = agent(model, tool=lambda task: loopstop.report_progress(score=1) or task)
    assert [worker.ask("One."), worker.ask("Two.")] == ["Done.", "Done."]
    assert report().verdict == "ok"


def test_a_state_that_cannot_be_read_does_no_harm(under):
    report, circle = under(TIGHT), []
    circle.append(circle)
    with loopstop.session():
        for state in (object(), circle, {"page": object()}) * 2:
            loopstop.report_progress(state)
    assert report().verdict == "ok"


@pytest.mark.parametrize(("given", "cause"), [({}, "needs a state or a score"), ({"score": "9"}, "not str")])
def test_a_report_that_says_nothing_is_refused(given, cause):
    with pytest.raises(TypeError, match=cause):
        loopstop.report_progress(**given)
