"""Bodies on their way in. However many there are and however slow, together they take bounded memory."""

import asyncio
import io

from fastapi import Request

from loopstop_processor.errors import BadTrace, TooLarge, Unavailable
from loopstop_processor.pipeline import MAX_BODY_BYTES

MAX_ARRIVING_BYTES = 256 << 20
UPLOAD_SECONDS = 60
NO_ROOM = "the server has more spans than it can take just now"
# A few large uploads that stall must not shut out the ordinary ones.
_LARGE_BYTES = 4 << 20
_KEPT_FOR_ORDINARY_BYTES = 64 << 20


class Uploads:
    """For the event loop."""

    def __init__(self, seconds: float = UPLOAD_SECONDS) -> None:
        self._seconds = seconds
        self._arriving = 0

    async def whole_body(self, request: Request) -> bytes:
        announced = request.headers.get("content-length", "")
        _check_size(int(announced) if announced.isdecimal() else 0)
        piece, has_more = await _next_piece(request)
        if not has_more:
            return piece
        body = io.BytesIO()
        try:
            async with asyncio.timeout(self._seconds):
                while has_more:
                    self._keep(piece, body)
                    piece, has_more = await _next_piece(request)
                self._keep(piece, body)
            return body.getvalue()
        except TimeoutError:
            raise Unavailable(f"the body took more than {self._seconds:g} s to arrive") from None
        finally:
            self._arriving -= body.tell()
            # A refusal's traceback holds this frame.
            body.close()

    def _keep(self, piece: bytes, body: io.BytesIO) -> None:
        _check_size(size := body.tell() + len(piece))
        room = MAX_ARRIVING_BYTES - (_KEPT_FOR_ORDINARY_BYTES if size > _LARGE_BYTES else 0)
        if self._arriving + len(piece) > room:
            raise Unavailable(NO_ROOM)
        self._arriving += body.write(piece)


async def _next_piece(request: Request) -> tuple[bytes, bool]:
    message = await request.receive()
    if message["type"] == "http.disconnect":
        raise BadTrace("the sender hung up before its end")
    return message.get("body", b""), message.get("more_body", False)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLarge(f"it is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
