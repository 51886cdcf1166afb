"""A span that is larger than a message travels in pieces, in a stream of their own."""

import secrets
from contextlib import suppress

from nats.js import JetStreamContext
from nats.js.errors import NotFoundError

from loopstop_processor.cluster.connection import FAILURES
from loopstop_processor.cluster.partitions import PIECES

# On the message that stands for them: their subject. Its body lists their places in the stream.
HEADER = "Loopstop-Pieces"
_NO_SUCH_MESSAGE = 10037


def new_subject() -> str:
    return f"loopstop.pieces.{secrets.token_hex(12)}"


async def joined(jetstream: JetStreamContext, places: bytes) -> bytes | None:
    """None if they are gone: the span has been stored before, or its sender was refused."""
    try:
        return b"".join([(await jetstream.get_msg(PIECES, int(at))).data or b"" for at in places.split()])
    except NotFoundError as error:
        if error.err_code != _NO_SUCH_MESSAGE:
            raise
    except ValueError:
        pass
    return None


async def discard(jetstream: JetStreamContext, subject: str) -> None:
    with suppress(*FAILURES):
        await jetstream.purge_stream(PIECES, subject=subject)
