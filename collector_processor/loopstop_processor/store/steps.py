"""A stored session's steps. Its spans are never all in memory: with their history they can be gigabytes."""

from collections.abc import Callable, Iterator

from loopstop_detection.dialects import read_step
from loopstop_detection.step import Step
from loopstop_processor.otlp.batch import Batch
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store.reader import Reader, SessionNames


def stored_steps(
    reader: Reader, session: SessionNames, pause: Callable[[], None] = right_of_way.give_way
) -> Iterator[Step]:
    for request in reader.spans_in_parts(session):
        batch = Batch()
        batch.add(request)
        for received in batch.spans:
            pause()
            yield read_step(received.span)
