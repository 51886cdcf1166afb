"""Reading a reply as it passes on its way to the host, and ending it at a kill."""

import re
import socket
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from typing import Any

from loopstop._internal.cut_off import interrupted_by_a_kill
from loopstop._internal.errors import shielded
from loopstop._internal.exchange import Answer
from loopstop._internal.formats import Body, Format, parsed
from loopstop._internal.model_call import ModelCall

MAX_UNREAD_BYTES = 32 << 20
_AFTER_AN_EVENT = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")
_REPLACED = ("iter_bytes", "aiter_bytes", "close", "aclose")


class _Reading:
    """The answer so far. The body is a stream of events, or one JSON document."""

    def __init__(self, wire: Format, response: Any) -> None:
        self._wire = wire
        self._has_events = "json" not in response.headers.get("content-type", "")
        self._body: Body = {}
        self._unread = bytearray()

    def add(self, piece: bytes) -> bool:
        """Returns whether the answer is now whole."""
        if len(self._unread) < MAX_UNREAD_BYTES:
            self._unread += piece
        if not self._has_events or b"\n" not in piece:
            return False
        *lines, self._unread = self._unread.split(b"\n")
        return any(self._add_event(line[5:].strip()) for line in lines if line.startswith(b"data:"))

    def answer(self) -> Answer:
        with shielded("reading a reply"):
            if not self._has_events:
                return self._wire.read_answer(parsed(self._unread))
            self.add(b"\n")
            return self._wire.read_answer(self._body)
        return Answer()

    def _add_event(self, data: bytearray) -> bool:
        return data == b"[DONE]" or self._wire.add_event(self._body, parsed(data))


def read_whole(wire: Format, response: Any) -> Answer:
    body = parsed(response.content)
    if body:
        return wire.read_answer(body)
    reading = _Reading(wire, response)
    reading.add(response.content)
    return reading.answer()


def follow(call: ModelCall, wire: Format, response: Any) -> None:
    """`response` is of `httpx` or `httpx2`, and has not been read yet."""
    reading = _Reading(wire, response)
    tap = _Tap(call, reading, response)
    for method in _REPLACED:
        setattr(response, method, getattr(tap, method))
    weakref.finalize(response, lambda: call.answered(reading.answer()))
    call.began()


def _split_after_events(chunk: bytes) -> list[bytes]:
    if b"\r" in chunk:
        return _AFTER_AN_EVENT.split(chunk)
    # Far quicker than the pattern, which looks behind each byte.
    *events, rest = chunk.split(b"\n\n")
    return [*(event + b"\n\n" for event in events), rest]


async def _close(chunks: Any) -> None:
    # When a stream is abandoned, the event loop closes this and our own generator side by side.
    with suppress(RuntimeError):
        await chunks.aclose()


class _Tap:
    """Stands in for the methods by which a response is read and closed, until it is closed."""

    def __init__(self, call: ModelCall, reading: _Reading, response: Any) -> None:
        self._call = call
        self._reading = reading
        self._response = response
        self._plain = {method: getattr(response, method) for method in _REPLACED}
        self._waiting = self._closed = self._whole = False
        self._hanging_up = threading.RLock()

    def iter_bytes(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        gate, conversation = self._call.runtime.gate, self._call.conversation
        with (
            closing(self._plain["iter_bytes"](*args, **kwargs)) as chunks,
            closing(self._response),
            self._ending(),
        ):
            while True:
                with self._wait(), interrupted_by_a_kill(gate, conversation, self._hang_up):
                    chunk = next(chunks, None)
                if chunk is None:
                    return
                yield from self._events(chunk)

    async def aiter_bytes(self, *args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        chunks = self._plain["aiter_bytes"](*args, **kwargs)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(_close, chunks)
            stack.push_async_callback(self._response.aclose)
            with self._ending():
                while True:
                    with self._wait(), self._call.cut_off():
                        chunk = await anext(chunks, None)
                    if chunk is None:
                        return
                    for event in self._events(chunk):
                        yield event

    def close(self) -> None:
        self._closing()
        self._plain["close"]()

    async def aclose(self) -> None:
        self._closing()
        await self._plain["aclose"]()

    def _events(self, chunk: bytes) -> Iterator[bytes]:
        """One at a time, so that none is handed on after a kill."""
        for piece in filter(None, _split_after_events(chunk)):
            if not self._whole:
                with shielded("reading a stream"):
                    self._whole = self._reading.add(piece)
                if self._whole:
                    self._call.answered(self._reading.answer())
                    self._call.admit()
                else:
                    self._call.check()
            yield piece

    @contextmanager
    def _wait(self) -> Iterator[None]:
        self._waiting = True
        try:
            yield
        finally:
            self._waiting = False

    @contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            self._call.answered(self._reading.answer())
            raise
        except BaseException as error:
            self._call.failed(error, self._reading.answer())
            raise
        if not self._whole:
            self._call.answered(self._reading.answer())
            self._call.admit()

    def _closing(self) -> None:
        # The connection is about to be someone else's.
        with self._hanging_up:
            self._closed = True
        for method in _REPLACED:
            vars(self._response).pop(method, None)
        if not self._waiting and not self._whole:
            self._call.answered(self._reading.answer())

    def _hang_up(self) -> None:
        """Wake a thread that is blocked in a read. An HTTP/2 connection also carries other people's calls."""
        with self._hanging_up, suppress(KeyError, AttributeError, TypeError, OSError):
            if not self._closed and self._response.http_version == "HTTP/1.1":
                connection = self._response.extensions["network_stream"].get_extra_info("socket")
                # Not the method of a TLS socket, which changes state that the reader is using.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
