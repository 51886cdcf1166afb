import time

from loopstop._internal.outbox import MAX_BYTES, Outbox
from tests.processes import eventually


def test_fresh_items_pass_one_that_is_refused_and_it_follows_when_it_can():
    delivered, refusing = [], {"old"}

    def deliver(batch):
        accepted = not refusing.intersection(batch)
        delivered.extend(batch if accepted else ["refusal"])
        return accepted

    outbox = Outbox("tests", deliver)
    outbox.put("old", 1)
    eventually(lambda: delivered)
    outbox.put("fresh", 1)
    eventually(lambda: "fresh" in delivered)
    refusing.clear()
    eventually(lambda: "old" in delivered)
    outbox.close()


def test_a_full_outbox_drops_its_oldest():
    delivered, accepting = [], []
    outbox = Outbox("tests", lambda batch: bool(accepting) and not delivered.extend(batch))
    for item in range(100):
        outbox.put(item, MAX_BYTES // 4)
    accepting.append(True)
    outbox.close()
    outbox.wait(time.monotonic() + 60)
    assert 99 in delivered
    assert len(delivered) <= 5
