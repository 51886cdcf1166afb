import signal
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import loopstop
from loopstop._internal import lifecycle
from tests.cluster.machines import ClickHouse, Nats
from tests.doors import Door
from tests.processes import Server, eventually


def is_refused(session):
    try:
        with loopstop.session(session):
            loopstop.tool(lambda: None)()
    except loopstop.AgentKilled:
        return True
    return False


def test_an_agent_leaves_a_node_that_is_cut_off_and_takes_its_old_orders_only_for_want_of_any(tmp_path):
    def node(name, nats_url):
        (tmp_path / name).mkdir()
        started = Server(tmp_path / name, "--nats", nats_url, "--clickhouse", clickhouse.dsn).start()
        stack.callback(started.stop, signal.SIGKILL)
        return started

    with ExitStack() as stack:
        nats = stack.enter_context(closing(Nats(tmp_path, size=1)))
        clickhouse = stack.enter_context(closing(ClickHouse(tmp_path)))
        to_nats = stack.enter_context(closing(Door(urlsplit(nats.urls[0]).port)))
        sound, cut_off = node("sound", nats.urls[0]), node("cut off", to_nats.url.replace("http", "nats"))
        to_sound = stack.enter_context(closing(Door(sound.port)))
        urls = f"{cut_off.url},{to_sound.url}"
        stack.callback(loopstop.init, url="off")

        sound.kill(session="early")
        to_sound.fail("is full")
        loopstop.init(url=urls)
        eventually(lambda: is_refused("early"))
        to_sound.fail(None)
        to_nats.fail("hangs")
        sound.kill(session="late")
        eventually(lambda: is_refused("late"))
        assert cut_off.get("/check", session="late")["allow"]

        to_sound.fail("refuses")
        eventually(lambda: not lifecycle.runtime().link.feed.connected)
        assert is_refused("late")

        # So that no order is carried over.
        loopstop.init(url="off")
        loopstop.init(url=urls)
        eventually(lambda: is_refused("early"))
        assert not is_refused("late")
