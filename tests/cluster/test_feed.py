"""One partition's messages, on real NATS."""

import queue
from contextlib import contextmanager

import pytest

from loopstop_processor.cluster.feed import Feed
from loopstop_processor.cluster.partitions import STREAM, Partitions, QueueSettings, subject_of
from tests.processes import eventually


class Taker:
    def __init__(self):
        self.deliveries, self.batch = queue.SimpleQueue(), 4
        self.take = self.deliveries.put
        self.is_waiting = False

    def room(self):
        self.is_waiting = not self.batch
        return self.batch

    def next(self, count):
        # Less than JetStream waits before it sends a message again.
        return [self.deliveries.get(timeout=45) for _ in range(count)]


@pytest.fixture
def connection(nats):
    with nats.connect() as made:
        Partitions(made, QueueSettings(partitions=1, megabytes=1))
        yield made


@contextmanager
def feeding(connection):
    taker = Taker()

    async def start():
        return Feed(connection, 0, lambda: True, taker)

    feed = connection.call(start())
    yield taker
    connection.call(feed.stop(0))


def publish(connection, *bodies):
    for body in bodies:
        connection.call(connection.jetstream.publish(subject_of(0), body))


def test_what_the_last_holder_did_not_store_and_what_a_rival_took_come_before_anything_newer(connection):
    publish(connection, b"1", b"2", b"3")
    with feeding(connection) as first:
        first.next(3)[0].settle(True)
        eventually(lambda: connection.call(connection.jetstream.stream_info(STREAM)).state.messages == 2)
    publish(connection, b"4")

    with feeding(connection) as second:
        assert [delivery.body for delivery in second.next(3)] == [b"2", b"3", b"4"]
        second.batch = 0
        eventually(lambda: second.is_waiting)
        publish(connection, b"5", b"6")
        rival = connection.call(connection.jetstream.pull_subscribe_bind("partition_0", STREAM))
        assert connection.call(rival.fetch(1))[0].data == b"5"
        second.batch = 4
        assert [delivery.body for delivery in second.next(2)] == [b"5", b"6"]
