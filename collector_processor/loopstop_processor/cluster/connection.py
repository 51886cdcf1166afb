"""A connection to NATS on a thread and an event loop of its own, for callers that block."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import nats.errors
from nats.aio.client import Client
from nats.js.errors import APIError, BucketNotFoundError
from nats.js.kv import KeyValue

from loopstop_processor.errors import CannotStart, Unavailable

logger = logging.getLogger("loopstop.cluster")

T = TypeVar("T")

# All that NATS raises when it is away, electing a leader or full. A time-out is an OSError.
FAILURES = (nats.errors.Error, OSError)
REQUEST_SECONDS = 2.0
RETRY_SECONDS = 0.25
# Long enough for servers that were started together with this one to elect their leaders.
START_SECONDS = 45.0
_CALL_SECONDS = 10.0
_PING_SECONDS = 2


def unavailable(error: BaseException) -> Unavailable:
    said = error.description if isinstance(error, APIError) else str(error).removeprefix("nats: ")
    return Unavailable(f"NATS cannot be used just now: {said or 'it did not answer'}")


class Connection:
    """`client` and `jetstream` may be used on `loop` alone: give their coroutines to `call` or `spawn`."""

    def __init__(self, urls: Sequence[str], name: str) -> None:
        """Raises CannotStart. Once it is made, it reconnects for ever."""
        self._shown = ", ".join(map(_without_secrets, urls))
        self._name = name
        self._last_error: Exception | None = None
        self._is_closing = False
        self.client = Client()
        self.jetstream = self.client.jetstream(timeout=REQUEST_SECONDS)
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name=f"loopstop-{name}", daemon=True)
        self._thread.start()
        try:
            self.spawn(self._connect(list(urls))).result()
        except (*FAILURES, ValueError) as error:
            self.close()
            cause = str(self._last_error or error).removeprefix("nats: ") or "it did not answer"
            raise CannotStart(f"cannot use NATS at {self._shown}: {cause}") from None

    def __str__(self) -> str:
        return self._shown

    @property
    def is_connected(self) -> bool:
        return self.client.is_connected

    @property
    def replicas(self) -> int:
        return 3 if self.client._server_info.get("cluster") else 1

    def spawn(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def call(self, work: Coroutine[Any, Any, T], seconds: float = _CALL_SECONDS) -> T:
        """Wait for it, from any other thread. Whatever NATS raises becomes Unavailable.

        So catch what you expect, such as a missing key, inside `work`. A write that fails may have been made.
        """
        future = self.spawn(work)
        try:
            return future.result(seconds)
        except (*FAILURES, CancelledError) as error:
            future.cancel()
            raise unavailable(error) from None

    def set_up(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Like `call`, for the start: it tries until JetStream has a leader, or raises CannotStart."""
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                return self.call(work())
            except Unavailable as error:
                if time.monotonic() > deadline:
                    raise CannotStart(f"JetStream at {self} is off, or has no leader. {error}") from None
                time.sleep(RETRY_SECONDS)

    def bucket(self, name: str, max_age: float | None = None) -> KeyValue:
        """The replicated key-value bucket `loopstop_NAME`, made if need be. Reads go to its leader."""

        async def open_bucket() -> KeyValue:
            try:
                return await self.jetstream.key_value(f"loopstop_{name}")
            except BucketNotFoundError:
                return await self.jetstream.create_key_value(
                    bucket=f"loopstop_{name}", ttl=max_age, replicas=self.replicas, direct=False
                )

        return self.set_up(open_bucket)

    def close(self) -> None:
        self._is_closing = True
        with suppress(Unavailable):
            self.call(self._close(), 2 * REQUEST_SECONDS)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _connect(self, urls: list[str]) -> None:
        async with asyncio.timeout(START_SECONDS) as patience:

            async def note(error: Exception) -> None:
                self._last_error = error
                # The client would try a wrong password again for ever.
                if "authorization violation" in str(error).lower() and not self.client.stats["reconnects"]:
                    with suppress(RuntimeError):
                        patience.reschedule(0)

            await self.client.connect(
                urls,
                name=f"loopstop-{self._name}",
                error_cb=note,
                disconnected_cb=self._saying("The connection to NATS for %s is lost."),
                reconnected_cb=self._saying("The connection to NATS for %s is back."),
                max_reconnect_attempts=-1,
                reconnect_time_wait=RETRY_SECONDS,  # type: ignore[arg-type]
                ping_interval=_PING_SECONDS,
                max_outstanding_pings=3,
            )
        # While there is no connection, a write is to fail. Kept for later, it could undo a newer one.
        self.client._max_pending_size = 0

    def _saying(self, message: str) -> Callable[[], Awaitable[None]]:
        async def say() -> None:
            if not self._is_closing:
                logger.warning(message, self._name)

        return say

    async def _close(self) -> None:
        with suppress(*FAILURES):
            if self.client.is_connected or self.client.is_reconnecting:
                await asyncio.wait_for(self.client.close(), REQUEST_SECONDS)
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=REQUEST_SECONDS / 2)


def _without_secrets(url: str) -> str:
    scheme, _, rest = url.rpartition("://")
    return f"{scheme or 'nats'}://{rest.rpartition('@')[2]}"


def parse_urls(text: str) -> list[str]:
    """Raises CannotStart."""
    urls = [url.strip() for url in text.split(",")]
    for url in urls:
        try:
            parts = urlsplit(url)
            is_sound = parts.scheme in ("nats", "tls") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise CannotStart(
                "--nats takes URLs such as nats://host:4222 or tls://host:4222, with commas between"
            )
    # In a list, the client gives a URL no default port.
    return [url if urlsplit(url).port else f"{url.rstrip('/')}:4222" for url in urls]
