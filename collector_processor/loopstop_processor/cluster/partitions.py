"""The stream that spans wait in, and how it is divided."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from nats.js import api
from nats.js.errors import APIError, NotFoundError

from loopstop_detection.text import digest
from loopstop_processor.cluster.connection import Connection
from loopstop_processor.errors import CannotStart

STREAM = "loopstop_spans"
PIECES = "loopstop_pieces"

_MOST_PARTITIONS = 1024
_LARGEST_MESSAGE = 512 << 10
_ROOM_FOR_HEADERS = 256
# Pieces are deleted with their message. This clears those of one that was never published.
_PIECES_SECONDS = 7 * 86_400
_NO_STORAGE = 10047


@dataclass(frozen=True)
class QueueSettings:
    """They hold only for the node that makes the stream."""

    partitions: int = 16
    megabytes: int = 1024

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "QueueSettings":
        """Raises CannotStart."""

        def number(name: str, default: int, most: int) -> int:
            text = environment.get(name) or str(default)
            if not (text.isascii() and text.isdigit() and len(text) < 12 and 0 < int(text) <= most):
                raise CannotStart(f"{name} must be a whole number from 1 to {most:,}")
            return int(text)

        return cls(
            number("LOOPSTOP_PARTITIONS", cls.partitions, _MOST_PARTITIONS),
            number("LOOPSTOP_QUEUE_MB", cls.megabytes, 1 << 30),
        )


class Partitions:
    """Each is a subject of the stream, so every node reads their number from there."""

    def __init__(self, connection: Connection, settings: QueueSettings) -> None:
        """Raises CannotStart."""
        limits = api.StreamConfig(
            storage=api.StorageType.FILE,
            num_replicas=connection.replicas,
            max_bytes=settings.megabytes << 20,
            # Full means that senders are refused, and never that accepted spans are dropped.
            discard=api.DiscardPolicy.NEW,
        )
        subjects = [subject_of(partition) for partition in range(settings.partitions)]
        spans = limits.evolve(name=STREAM, subjects=subjects, retention=api.RetentionPolicy.WORK_QUEUE)
        pieces = limits.evolve(name=PIECES, subjects=["loopstop.pieces.*"], max_age=_PIECES_SECONDS)
        self.count = len(connection.set_up(partial(_made, connection, spans)).subjects or ())
        connection.set_up(partial(_made, connection, pieces))
        self.largest_message = min(_LARGEST_MESSAGE, connection.client.max_payload - _ROOM_FOR_HEADERS)

    def of(self, name: str) -> int:
        """That of a session's id, or of a trace's."""
        return digest(name) % self.count


def subject_of(partition: int) -> str:
    return f"loopstop.spans.{partition}"


def lease_of(partition: int) -> str:
    return f"partition.{partition}"


async def _made(connection: Connection, wanted: api.StreamConfig) -> api.StreamConfig:
    assert wanted.name
    try:
        return (await connection.jetstream.stream_info(wanted.name)).config
    except NotFoundError:
        pass
    try:
        return (await connection.jetstream.add_stream(wanted)).config
    except APIError as error:
        if error.err_code == _NO_STORAGE:
            raise CannotStart("JetStream has too little storage for twice LOOPSTOP_QUEUE_MB") from None
        raise
