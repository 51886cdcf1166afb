import pytest

from tests.traces import Agent, report, reports, stamped


def pass_round(names, laps, message=lambda giver, lap: f"Over to you, says {giver}."):
    first = Agent(name=names[0]).prompt("Get it done.")
    team = [first, *map(first.colleague, names[1:])]
    for lap in range(laps):
        for giver, taker in zip(team, team[1:] + team[:1], strict=True):
            giver.hand_off(taker.name, message(giver.name, lap))
    return first


def test_two_agents_passing_the_same_work_are_killed():
    made = report(pass_round(["triage", "billing"], 6))
    assert (made.verdict, made.handoffs, made.tool_calls) == ("kill", 12, 0)
    (finding,) = made.findings
    assert (
        finding.message == "billing and triage passed the same work back and forth 3 times with nothing new"
    )


@pytest.mark.parametrize("size", [3, 7])
def test_a_cycle_may_be_of_any_length(size):
    (finding,) = report(pass_round([f"agent{n}" for n in range(size)], 5)).findings
    assert finding.detector == "delegation"
    assert f"agent{size - 1} passed the same work round" in finding.message


def test_rounds_in_which_one_side_brings_something_new_are_healthy():
    def message(giver, lap):
        return f"Draft {lap}" if giver == "writer" else "Try again."

    assert report(pass_round(["writer", "reviewer"], 20, message)).verdict == "ok"


def test_the_same_hand_offs_are_healthy_while_real_work_is_done_between_them():
    lead = Agent(name="lead").prompt("Clear the queue.")
    worker = lead.colleague("worker")
    for ticket in range(20):
        lead.hand_off("worker", "Next.")
        worker.step("take_ticket", {}, f"ticket {ticket}").hand_off("lead", "Done.")
    assert report(lead).verdict == "ok"


def test_bare_hand_offs_are_healthy_while_the_replies_around_them_are_new():
    writer = Agent(name="writer").prompt("Write it.")
    reviewer = writer.colleague("reviewer")
    for lap in range(20):
        writer.step("transfer_to_reviewer", {}, "ok", text=f"Draft {lap}")
        reviewer.step("transfer_to_writer", {}, "ok")
    made = report(writer)
    assert (made.verdict, made.handoffs) == ("ok", 40)


def test_work_that_is_given_out_and_never_comes_back_is_no_cycle():
    lead = Agent(name="lead").prompt("Ask around.")
    for _ in range(20):
        lead.hand_off("worker", "Take a look.")
    assert report(lead).verdict == "ok"


@pytest.mark.parametrize("names", [["scout"], ["planner", "reviewer"]])
def test_nested_delegation_is_caught_while_none_of_its_calls_has_ended(names):
    root = agent = Agent(name=names[0]).prompt("Begin.")
    for depth in range(1, 10):
        agent.reply(calls=[("ask", {"task": "Find where the settings are loaded."})])
        agent = agent.colleague(names[depth % len(names)]).prompt("Find where the settings are loaded.")
    made = report(root)
    assert (made.verdict, made.findings[0].detector, made.runs) == ("kill", "delegation", 1)


def test_copies_of_an_agent_that_each_search_for_their_prompt_are_not_recursion():
    lead = Agent(name="solver")
    solvers = [lead.colleague("solver").prompt("Who wrote Middlemarch?") for _ in range(10)]
    started, asked = lead.clock.now, []
    for solver in solvers:
        lead.clock.now = started
        asked += solver.reply(calls=[("search", {"q": "Who wrote Middlemarch?"})])
    for solver, call_id in zip(solvers, asked, strict=True):
        solver.tool("search", {"q": "Who wrote Middlemarch?"}, "George Eliot", call_id)
    assert report(lead).verdict == "ok"


def test_stock_messages_in_a_changing_order_are_a_cycle():
    lines = ["Yours.", "Not mine.", "Over to you.", "You take it.", "Please handle.", "Back to you."]
    made = report(pass_round(["a", "b"], 12, lambda _, lap: lines[lap % 6]))
    assert [finding.detector for finding in made.findings] == ["delegation"]


def test_a_constant_exchange_beside_a_third_agent_with_news_is_healthy():
    lead = Agent(name="lead").prompt("Go.")
    clerk = lead.colleague("clerk")
    for item in range(20):
        lead.hand_off("clerk", "Ready?")
        clerk.hand_off("lead", "Ready.")
        lead.hand_off("courier", f"Take parcel {item}.")
    assert report(lead).verdict == "ok"


@pytest.mark.parametrize("number", [list, stamped])
def test_an_agent_that_is_named_like_its_service_is_not_taken_for_the_one_that_it_handed_to(number):
    namesake = Agent(name="test").prompt("Get it done.")
    billing = namesake.colleague("billing")
    for _ in range(6):
        namesake.hand_off("billing", "Yours.")
        billing.hand_off("test", "No, yours.")
    (made,) = reports(number(namesake.spans))
    assert [finding.message for finding in made.findings] == [
        "billing and test passed the same work back and forth 3 times with nothing new"
    ]


@pytest.mark.parametrize("number", [list, stamped])
def test_an_agent_that_is_named_like_its_service_may_give_out_work_like_any_other(number):
    lead = Agent(name="test").prompt("Ask around.")
    lead.colleague("worker").prompt("Stand by.").reply("Ready.")
    for _ in range(20):
        lead.hand_off("worker", "Take a look.")
    (made,) = reports(number(lead.spans))
    assert made.verdict == "ok"
