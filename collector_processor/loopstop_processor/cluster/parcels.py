"""What travels to a partition. A message is any number of parcels, end to end.

A parcel is a label in JSON and an OTLP request, each after its length.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import orjson
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from loopstop_processor.otlp import wire
from loopstop_processor.otlp.batch import Batch, Received

_LENGTHS = struct.Struct("!II")
_RESOURCE_SPANS, _SCOPE_SPANS, _SPANS = 0x0A, 0x12, 0x12
_ROOM_FOR_A_LABEL = 512


class Addressed(NamedTuple):
    received: Received
    # Its session, if that is known and the span does not say it.
    session: str
    # Otherwise, the partition that is proposed for its conversation.
    home: int


class Move(NamedTuple):
    """Stored steps of this session await its holder."""

    session: str
    is_named: bool
    # Whether they were stored under another name, so that a holder who has the session lacks them.
    is_news: bool
    # The trace and span ids of those that have not been judged.
    unjudged: list[tuple[str, str]]


@dataclass(slots=True)
class Parcel:
    token: str
    spans: list[Addressed] = field(default_factory=list)
    # Traces, and the sessions that they have turned out to belong to.
    names: list[tuple[str, str]] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)


class Parcels(dict[int, Parcel]):
    """One token's, by partition."""

    def __init__(self, token: str) -> None:
        self._token = token

    def __missing__(self, partition: int) -> Parcel:
        parcel = self[partition] = Parcel(self._token)
        return parcel


def packed(parcel: Parcel, size: int) -> Iterator[bytes]:
    """In halves, and halves of those, until each fits or holds only one thing."""
    yield from _fitted(parcel, [one.received.original.SerializeToString() for one in parcel.spans], size)


def split(message: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The label and the request of each parcel. Other bytes give a pair that `unpacked` refuses."""
    at = 0
    while at < len(message):
        label, request = _LENGTHS.unpack(message[at : at + _LENGTHS.size].ljust(_LENGTHS.size))
        start, at = at + _LENGTHS.size, at + _LENGTHS.size + label + request
        yield message[start : start + label], message[start + label : at]


def unpacked(label: bytes, request: bytes) -> Parcel:
    said, batch = orjson.loads(label), Batch()
    batch.add(ExportTraceServiceRequest.FromString(request))
    addresses = (address for count, *address in said["runs"] for _ in range(count))
    spans = [Addressed(one, *address) for one, address in zip(batch.spans, addresses, strict=True)]
    return Parcel(said["token"], spans, said["names"], [Move(*move) for move in said["moves"]])


def _fitted(parcel: Parcel, bodies: list[bytes], size: int) -> Iterator[bytes]:
    names, spans, moves = parcel.names, parcel.spans, parcel.moves
    things = len(names) + len(spans) + len(moves)
    may_fit = things <= 1 or sum(map(len, bodies)) + _ROOM_FOR_A_LABEL <= size
    if may_fit and (len(whole := _whole(parcel, bodies)) <= size or things <= 1):
        yield whole
        return
    # They are read in this order, so they are cut in it.
    in_names = things // 2
    in_spans = max(0, in_names - len(names))
    in_moves = max(0, in_spans - len(spans))
    first = Parcel(parcel.token, spans[:in_spans], names[:in_names], moves[:in_moves])
    second = Parcel(parcel.token, spans[in_spans:], names[in_names:], moves[in_moves:])
    yield from _fitted(first, bodies[:in_spans], size)
    yield from _fitted(second, bodies[in_spans:], size)


def _whole(parcel: Parcel, bodies: list[bytes]) -> bytes:
    runs = [(len(list(run)), *address) for address, run in groupby(one[1:] for one in parcel.spans)]
    moves = [tuple(move) for move in parcel.moves]
    label = orjson.dumps({"token": parcel.token, "runs": runs, "names": parcel.names, "moves": moves})
    pairs = zip(parcel.spans, bodies, strict=True)
    request = b"".join(
        _within(envelope, b"".join(wire.field(_SPANS, body) for _, body in together))
        for envelope, together in groupby(pairs, lambda pair: pair[0].received.envelope)
    )
    return b"".join((_LENGTHS.pack(len(label), len(request)), label, request))


def _within(envelope: bytes, spans: bytes) -> bytes:
    fields = (
        wire.field(tag, envelope[start:end] + (spans if tag == _SCOPE_SPANS else b""))
        for tag, start, end in wire.fields(envelope, 0, len(envelope))
    )
    return wire.field(_RESOURCE_SPANS, b"".join(fields))
