"""A stored session's steps. Its spans are never all in memory: with their history they can be gigabytes."""

from collections.abc import Callable, Iterable, Iterator

from loopstop_detection.dialects import read_step
from loopstop_detection.step import Step
from loopstop_processor.otlp.batch import Batch
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store.extents import Extent, latest
from loopstop_processor.store.reader import Reader, SessionNames, StoredSpan, in_parts

MOST_REPLAYED = Extent(spans=100_000, size=1 << 30)


def steps_in(
    spans: Iterable[StoredSpan], pause: Callable[[], None] = right_of_way.give_way
) -> Iterator[Step]:
    for request in in_parts(spans):
        batch = Batch()
        batch.add(request)
        for received in batch.spans:
            pause()
            yield read_step(received.span)


def steps_to_replay(
    reader: Reader, session: SessionNames, pause: Callable[[], None] = right_of_way.give_way
) -> tuple[list[Step], list[str]]:
    """All of them, or the latest and a note for the report that says so."""
    spans, are_all = latest(reader, session.every, MOST_REPLAYED)
    steps = list(steps_in(spans, pause))
    note = (
        f"This session is too long to replay whole, so counts and findings cover its last {len(steps):,} "
        "spans. `loopstop export` gives all of them."
    )
    return steps, [] if are_all else [note]
