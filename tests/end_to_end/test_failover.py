"""Agents and commands with several URLs. Each is a door to one server, and can be made to fail by itself."""

from collections import Counter
from contextlib import ExitStack, closing

import pytest

import loopstop
from loopstop._internal.servers import Servers
from loopstop._internal.settings import read_settings
from tests import processes
from tests.doors import Door
from tests.processes import complaint, eventually

FAULTS = ("refuses", "hangs", "is full")


@pytest.fixture
def doors(server):
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Door(server.port))) for _ in range(3)]


@pytest.fixture
def in_the_order_given(monkeypatch):
    monkeypatch.setattr("secrets.SystemRandom.sample", lambda _, urls, __: list(urls))
    yield
    loopstop.init(url="off")


def urls(doors):
    return ",".join(door.url for door in doors)


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
def test_when_its_node_fails_an_agent_is_still_stored_listed_stopped_and_confirmed(
    fault, fleet, server, doors, session_id
):
    worker = fleet.worker(session_id, LOOPSTOP_URL=urls(doors))
    assert worker.do("Hello.") == "Done."
    used = eventually(lambda: [door for door in doors if door.saw("/presence")])
    for door in used[:2]:
        door.fail(fault)

    fleet.at_work(worker, "Slow work.", session=session_id, awaited=True)
    eventually(lambda: server.report(session_id).get("llm_calls") == 1)
    eventually(lambda: server.get("/reach", service=session_id)["targets"])
    order = server.kill("enough", session=session_id)
    assert worker.outcome().startswith("killed: enough")
    eventually(lambda: fleet.states(order) == {session_id: "stopped"})
    assert "cannot use its server" not in worker.process.communicate(timeout=60)[1]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.usefixtures("in_the_order_given")
def test_dead_urls_ahead_of_a_live_one_do_not_let_the_first_call_past_a_standing_order(
    fault, server, doors, session_id, monkeypatch
):
    # Room for a loaded machine, yet less than it takes to give up on a node that hangs.
    monkeypatch.setattr("loopstop._internal.link.FIRST_WAIT_SECONDS", 3)
    server.kill(session=session_id)
    for door in doors[:2]:
        door.fail(fault)
    loopstop.init(url=urls(doors))
    with pytest.raises(loopstop.AgentKilled), loopstop.session(session_id):
        loopstop.tool(lambda: pytest.fail("it ran"))()


@pytest.mark.usefixtures("in_the_order_given")
def test_a_node_that_is_full_keeps_its_stream_while_spans_and_turns_go_elsewhere(server, doors, session_id):
    doors[1].fail("refuses")
    loopstop.init(url=urls(doors))
    home = eventually(lambda: next((door for door in doors if door.saw("/presence")), None))
    home.fail("is full")
    (other,) = (door for door in doors if not door.fault)
    with loopstop.session(session_id):
        loopstop.tool(name=session_id, max_calls=5, per_seconds=60, shared=True)(lambda: "Done.")()
    eventually(lambda: server.report(session_id))
    order = server.kill(session=session_id)
    eventually(lambda: server.acknowledged(order, "received"))
    assert other.saw("/quotas")


@pytest.mark.usefixtures("in_the_order_given")
def test_failing_closed_refuses_nothing_during_a_move_and_everything_once_no_node_is_left(doors):
    def is_refused():
        try:
            with loopstop.session():
                loopstop.tool(lambda: None)()
        except loopstop.AgentKilled:
            return True
        return False

    loopstop.init(url=urls(doors), fail_closed=True)
    home = eventually(lambda: next((door for door in doors if door.saw("/presence")), None))
    home.fail("refuses")
    refusals = []
    eventually(lambda: refusals.append(is_refused()) or any(d.saw("/presence") for d in doors if not d.fault))
    assert not any(refusals)
    for door in doors:
        door.fail("refuses")
    eventually(is_refused)


def test_a_fleet_spreads_over_the_nodes_and_so_do_those_who_leave_one():
    choices = Counter(tuple(Servers("abc", None).from_home()[:2]) for _ in range(3000))
    assert len(choices) == 6
    assert min(choices.values()) > 350


@pytest.mark.parametrize("fault", FAULTS)
def test_commands_find_the_node_that_works_and_give_an_order_once(fault, server, doors, session_id):
    for door in doors[:2]:
        door.fail(fault)
    done = processes.loopstop("kill", session_id, "--reason", "enough", env={"LOOPSTOP_URL": urls(doors)})
    assert done.returncode == 0, done.stderr
    assert [order["match"]["session"] for order in server.get("/orders")] == [session_id]


def test_doctor_names_the_node_that_is_down_and_a_command_names_all_when_none_is_left(doors):
    doors[0].fail("refuses")
    done = processes.loopstop("doctor", "--url", urls(doors))
    assert done.returncode == 1
    assert f"Fault: The server at {doors[0].url} cannot be used, so agents turn" in done.stdout
    assert all(f"Server: answers at {door.url}" in done.stdout for door in doors[1:])
    for door in doors:
        door.fail("refuses")
    message = complaint(processes.loopstop("orders", "--url", urls(doors)))
    assert all(door.url in message for door in doors)


def test_a_list_may_have_spaces_repeats_and_a_last_comma_but_only_urls():
    assert read_settings(url=" http://a:1/, http://b:2,http://a:1,").urls == ("http://a:1", "http://b:2")
    for text in ("http://a:1,b:2", "http://a:1,off", ",", ["http://a:1"]):
        with pytest.raises(ValueError, match="URL"):
            read_settings(url=text)
