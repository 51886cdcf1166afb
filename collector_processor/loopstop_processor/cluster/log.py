"""A key-value bucket, read in the order in which it was written.

The reader asks the bucket's leader for whatever follows the last revision that it has. That takes no
consumer, so there is none to lose in an election, and nothing to miss.
"""

import asyncio
import base64
import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import nats.errors
from nats.aio.msg import Msg
from nats.js.api import DiscardPolicy, StreamConfig
from nats.js.errors import APIError, NotFoundError

from loopstop_processor.cluster.connection import REQUEST_SECONDS, Connection
from loopstop_processor.cluster.packing import HEADROOM_BYTES

_NO_MESSAGE = 10037
_MOST_AT_ONCE = 64


class Entry(NamedTuple):
    revision: int
    key: str
    value: bytes
    at: datetime


class Extent(NamedTuple):
    # Tells a bucket from an earlier one of the same name, which NATS has lost.
    identity: str
    last: int


class Log:
    """Safe to share between threads. All but `listen` block, and raise Unavailable."""

    def __init__(self, connection: Connection, name: str, max_age: float | None = None) -> None:
        self._connection, self._max_age = connection, max_age
        self._stream, self._prefix = f"KV_loopstop_{name}", f"$KV.loopstop_{name}."
        self._bell = f"loopstop.written.{name}"

    @property
    def most_bytes(self) -> int:
        return self._connection.client.max_payload - HEADROOM_BYTES

    def listen(self, listener: Callable[[int], None]) -> None:
        """Hear the revision of most writes, on the connection's loop. Raises CannotStart."""

        async def hear(message: Msg) -> None:
            listener(int(message.data))

        self._connection.set_up(lambda: self._connection.client.subscribe(self._bell, cb=hear))

    def extent(self) -> Extent:
        """The bucket is made if there is none."""
        return self._connection.call(self._extent())

    def put(self, key: str, value: bytes, once: bool = False) -> int:
        """With `once`, trying again within two minutes writes nothing, and gives the first revision."""

        async def write() -> int:
            headers = {"Nats-Msg-Id": key} if once else None
            written = await self._connection.jetstream.publish(self._prefix + key, value, headers=headers)
            with suppress(nats.errors.Error):
                await self._connection.client.publish(self._bell, b"%d" % written.seq)
            return written.seq

        return self._connection.call(write())

    def read(self, after: int, until: int, keys: str = ">") -> Iterator[Entry]:
        """Every entry between the two, and perhaps some later ones."""
        at_once = 1
        while after < until:
            starts = range(after + 1, min(after + at_once, until) + 1)
            at_once = min(2 * at_once, _MOST_AT_ONCE)
            for start, entry in zip(
                starts, self._connection.call(self._each_from(starts, keys)), strict=True
            ):
                if start <= after:
                    continue
                if entry is None:
                    return
                if entry.revision > start:
                    # Across a gap, every request brings the same entry.
                    at_once = 1
                after = entry.revision
                yield entry

    def erase(self, revision: int) -> None:
        async def delete() -> None:
            # Another node may have been first, and NATS has several errors for that.
            try:
                await self._connection.jetstream.delete_msg(self._stream, revision)
            except APIError:
                if (found := await self._first_from(revision, ">")) and found.revision == revision:
                    raise

        self._connection.call(delete())

    async def _extent(self) -> Extent:
        try:
            info = await self._connection.jetstream.stream_info(self._stream)
        except NotFoundError:
            # As the client would make a bucket, but that an entry can be erased.
            config = StreamConfig(
                name=self._stream,
                description=secrets.token_hex(8),
                subjects=[f"{self._prefix}>"],
                max_msgs_per_subject=1,
                max_age=self._max_age,
                num_replicas=self._connection.replicas,
                discard=DiscardPolicy.NEW,
                allow_rollup_hdrs=True,
            )
            info = await self._connection.jetstream.add_stream(config)
        if info.cluster and not info.cluster.leader:
            # A replica answers when there is no leader, and may be behind.
            raise nats.errors.Error("it is electing a leader")
        return Extent(info.config.description or "", info.state.last_seq)

    async def _each_from(self, starts: range, keys: str) -> list[Entry | None]:
        return await asyncio.gather(*(self._first_from(start, keys) for start in starts))

    async def _first_from(self, revision: int, keys: str) -> Entry | None:
        # The client offers this only as a direct read, which a replica that is behind may answer.
        asked = json.dumps({"seq": revision, "next_by_subj": self._prefix + keys}).encode()
        subject = f"$JS.API.STREAM.MSG.GET.{self._stream}"
        answer = json.loads((await self._connection.client.request(subject, asked, REQUEST_SECONDS)).data)
        if error := answer.get("error"):
            if error.get("err_code") == _NO_MESSAGE:
                return None
            raise APIError(error["code"], error.get("description"))
        found = answer["message"]
        key, value = found["subject"].removeprefix(self._prefix), base64.b64decode(found.get("data", ""))
        return Entry(found["seq"], key, value, datetime.fromisoformat(found["time"]))
