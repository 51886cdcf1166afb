"""Spans that wait on disk until it is known whose they are, and then leave in requests of a fit size."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import IO, NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from loopstop_detection.dialects import read_step
from loopstop_detection.step import Step
from loopstop_processor.otlp.batch import Received

# Far below the server's limit, since decoding a request takes its time from live work.
REQUEST_BYTES = 4 << 20


class Part(NamedTuple):
    request: bytes
    # Named if the request holds only some of one session. Else it holds whole sessions.
    session: str | None = None
    is_last: bool = True


class _Place(NamedTuple):
    envelope: bytes
    offset: int
    size: int


class Spool:
    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._places: dict[tuple[str, str], _Place] = {}
        self._envelopes: dict[bytes, bytes] = {}

    def keep(self, received: Received) -> Step:
        step, body = read_step(received.span), received.original.SerializeToString()
        envelope = self._envelopes.setdefault(received.envelope, received.envelope)
        self._places[step.trace_id, step.span_id] = _Place(envelope, self._scratch.tell(), len(body))
        self._scratch.write(body)
        return step

    def parts(self, sessions: dict[str, list[Step]]) -> Iterator[Part]:
        waiting: list[_Place] = []
        waiting_bytes = 0
        for name, steps in sessions.items():
            places = [self._places[step.trace_id, step.span_id] for step in steps]
            size = sum(map(_weight, places))
            if waiting and waiting_bytes + size > REQUEST_BYTES:
                yield Part(self._request(waiting))
                waiting, waiting_bytes = [], 0
            if size <= REQUEST_BYTES:
                waiting += places
                waiting_bytes += size
                continue
            for start, end in pairwise(chain(_starts(places), [len(places)])):
                yield Part(self._request(places[start:end]), name, is_last=end == len(places))
        if waiting:
            yield Part(self._request(waiting))

    def _request(self, places: Iterable[_Place]) -> bytes:
        request, indexes = ExportTraceServiceRequest(), dict[bytes, int]()
        for envelope, offset, size in places:
            if envelope not in indexes:
                indexes[envelope] = len(indexes)
                request.resource_spans.add().MergeFromString(envelope)
            self._scratch.seek(offset)
            spans = request.resource_spans[indexes[envelope]].scope_spans[0].spans
            spans.add().MergeFromString(self._scratch.read(size))
        return bytes(request.SerializeToString())


def _weight(place: _Place) -> int:
    return place.size + len(place.envelope)


def _starts(places: list[_Place]) -> Iterator[int]:
    room = -1
    for index, place in enumerate(places):
        if _weight(place) > room:
            yield index
            room = REQUEST_BYTES
        room -= _weight(place)
