import selectors
import socket
from contextlib import ExitStack

import pytest

from loopstop_api import crowd as module


@pytest.fixture
def watched(monkeypatch):
    """A selector, and a way to give it a socket with something to read."""
    monkeypatch.setattr(module, "crowd", module.Crowd())
    with ExitStack() as stack:
        selector = stack.enter_context(module.CrowdSelector())

        def ready(name, path):
            ours, theirs = map(stack.enter_context, socket.socketpair())
            selector.register(ours, selectors.EVENT_READ, name)
            module.crowd.note_request(ours.fileno(), path)
            theirs.send(b"x")
            return ours

        def one_round():
            keys = [key for key, _ in selector.select(0)]
            for key in keys:
                if key.data != "listener":
                    key.fileobj.recv(1)
            return [key.data for key in keys]

        yield selector, ready, one_round


def test_an_operator_is_heard_in_the_next_round_and_the_crowd_in_its_turn(watched):
    selector, ready, one_round = watched
    fleet = [ready(number, "/v1/traces") for number in range(20)]
    heard = one_round()
    ready("operator", "/api/v1/kills")
    selector.unregister(fleet[-1])
    second = one_round()
    assert (second[0], len(second) < 10) == ("operator", True)
    heard += second[1:] + [name for _ in range(20) for name in one_round()]
    assert sorted(heard) == list(range(19))


def test_new_connections_without_end_do_not_shut_the_crowd_out(watched):
    _, ready, one_round = watched
    module.crowd.listener = ready("listener", "").fileno()
    for number in range(20):
        ready(number, "/api/v1/presence")
    assert {name for _ in range(100) for name in one_round()} == {"listener", *range(20)}


def test_a_proxys_connection_leaves_the_crowd_with_its_next_request(watched):
    _, ready, one_round = watched
    shared = [ready(number, "/v1/traces") for number in range(20)][-1]
    module.crowd.is_halted = True
    assert one_round() == []
    module.crowd.note_request(shared.fileno(), "/api/v1/kills")
    assert one_round() == [19]
