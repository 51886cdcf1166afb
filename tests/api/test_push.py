import asyncio
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import orjson
import pytest
import requests

from loopstop_api.push import BACKLOG_BYTES, QUICKLY_READ, Push
from loopstop_detection.matches import Match
from loopstop_processor.control_file import ControlFile
from loopstop_processor.order_book import OrderBook
from tests.processes import eventually
from tests.traces import Agent, report


def subscribe(server):
    """A bare connection that has read the standing orders."""
    connection = socket.create_connection(("127.0.0.1", server.port), 60)
    connection.sendall(b"GET /api/v1/push HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
    read_until(connection, b"event: standing")
    return connection


def read_until(connection, wanted):
    read = b""
    while wanted not in read:
        piece = connection.recv(1 << 16)
        assert piece
        read += piece


@pytest.fixture
def with_push(tmp_path):
    """Runs a test with a Push of its own, and a way to subscribe over a real socket."""

    async def run(test, **options):
        async def subscriber():
            ours, theirs = socket.socketpair()
            reader, writer = await asyncio.open_connection(sock=theirs, limit=4 << 20)
            connection, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=ours)
            stack.callback(writer.close)
            stack.callback(connection.abort)
            stack.callback(asyncio.create_task(follow(connection)).cancel)
            await reader.readuntil(b"event: standing")
            return reader, writer.transport, connection

        async def follow(connection):
            async for _ in push.events(connection):
                pass

        with ExitStack() as stack:
            orders = OrderBook(stack.enter_context(closing(ControlFile(tmp_path / "orders"))))
            push = stack.enter_context(closing(Push(orders, **options)))
            await asyncio.wait_for(test(push, subscriber), 60)

    return lambda test, **options: asyncio.run(run(test, **options))


def test_a_silent_stream_is_sent_one_heartbeat_after_another(with_push):
    began = time.time()

    async def test(_, subscriber):
        reader, *_ = await subscriber()
        for _ in range(3):
            await reader.readuntil(b"\n\n\r\n")
        _, _, word, sent_at = (await reader.readuntil(b"\n\n\r\n")).split()
        assert (word, began - 1 < float(sent_at) < time.time() + 1) == (b"heartbeat", True)

    with_push(test, heartbeat_seconds=0.01)


def test_an_agent_that_has_stopped_reading_is_hung_up_on_and_holds_up_no_other(with_push):
    async def test(push, subscriber):
        _, stuck, to_stuck = await subscriber()
        healthy, _, to_healthy = await subscriber()
        stuck.pause_reading()
        piece = BACKLOG_BYTES // 8
        for number in range(24):
            push.publish("news", "x" * piece + f"#{number}")
            await healthy.readuntil(b'#%d"' % number)
            assert to_stuck.get_write_buffer_size() < BACKLOG_BYTES + 2 * piece
        assert (to_stuck.is_closing(), to_healthy.is_closing()) == (True, False)

    with_push(test)


def test_an_operators_order_goes_ahead_of_a_storm_of_detectors_orders(own_server, tmp_path):
    (finding,) = report(Agent().prompt("Go.").loop(5)).findings
    (tmp_path / "data").mkdir()
    with closing(ControlFile(tmp_path / "data" / "orders.sqlite3")) as file:
        book = OrderBook(file)
        for number in range(QUICKLY_READ):
            book.enforce(f"s{number}", finding)
        order = book.issue(Match(all=True), "an incident", "on-call", None)
    server = own_server()

    def opening():
        with server.call("GET", "/api/v1/push", stream=True) as stream:
            for name, data, _ in zip(*[stream.iter_lines(1 << 20)] * 3, strict=False):
                yield name.decode(), [one["id"] for one in orjson.loads(data[6:]).get("orders", ())]
                if name == b"event: standing":
                    return

    events = dict(opening())
    assert (events["event: order"], len(events["event: standing"])) == ([order.id], QUICKLY_READ + 1)
    server.release(order.id)
    assert order.id not in dict(opening())["event: standing"]


def test_an_order_that_is_reworded_is_sent_in_its_new_words(tmp_path):
    async def openings(book):
        order = book.issue(Match(all=True), "a private reason", "on-call", None)
        with closing(Push(book)) as push:
            before = b"".join(push._opening())
            book.reword({order.id}, "deleted")
            return before, b"".join(push._opening())

    with closing(ControlFile(tmp_path / "orders")) as file:
        before, after = asyncio.run(openings(OrderBook(file)))
    assert (b"private" in before, b"private" in after, b"deleted" in after) == (True, False, True)


def test_an_order_reaches_more_agents_than_the_usual_limit_on_open_files_allows(own_server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, hard))
    try:
        server = own_server()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    with ExitStack() as stack:
        agents = [stack.enter_context(subscribe(server)) for _ in range(210)]
        order = server.kill(all=True)
        for agent in agents:
            read_until(agent, order.encode())
    eventually(lambda: "loopstop_connected_agents 0.0" in server.call("GET", "/metrics").text)


def test_each_of_a_crowds_acknowledgements_is_on_record_when_it_is_answered(server, session_id):
    order = server.kill(session=session_id)

    def acknowledge(process, sessions):
        names = [f"{number}\0é'" for number in range(sessions)]
        body = [{"order": order, "state": "stopped", "process": process, "session": name} for name in names]
        body.append({"order": "unknown", "state": "stopped", "process": process})
        assert requests.post(f"{server.url}/api/v1/acknowledgements", json=body, timeout=60).ok
        recorded = server.acknowledged(order, "stopped")
        assert [one["session"] for one in recorded if one["process"] == process] == names

    sizes = [1, 2, 3, 300, 300, 1, 1, 5000]
    with ThreadPoolExecutor(len(sizes)) as threads:
        list(threads.map(acknowledge, "abcdefgh", sizes))
