from contextlib import closing, suppress

from loopstop_processor.cluster.leases import Leases
from loopstop_processor.errors import Unavailable
from tests.processes import eventually


def takes(leases, name):
    with suppress(Unavailable):
        return leases.acquire(name)


def test_a_lease_has_one_holder_until_it_is_released_or_its_holder_falls_silent(nats):
    with nats.connect() as staying, closing(Leases(staying)) as second:
        with nats.connect() as leaving:
            first = Leases(leaving)
            assert first.acquire("a", "b")
            assert not second.acquire("a")
            first.release("a")
            assert second.acquire("a")

            nats.kill(nats.leader("KV_loopstop_leases"))
            eventually(lambda: takes(second, "c") and takes(first, "d"))
            assert (second.holder("a"), second.holder("b")) == (second.node, first.node)
        eventually(lambda: takes(second, "b"))
        assert second.members() == [second.node]
