"""The roster of a cluster: each node tells the others who is connected to it, and what they report.

A process's stream may be at one node and its reports go to another, as behind a load balancer.
"""

import os
import queue
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from loopstop_detection.presence import Presence
from loopstop_detection.recent import Recent
from loopstop_processor.cluster.packing import pack, unpack
from loopstop_processor.cluster.wire import Wire
from loopstop_processor.reach import MISSED_SECONDS
from loopstop_processor.roster import Roster

_TELL_SECONDS = 0.25
_SILENT_SECONDS = 3.0
# By then a lost node's partitions have other holders, and its agents that can reach another node have.
_TAKE_OVER_SECONDS = 12.0
_REPORTS = 50_000


@dataclass(frozen=True)
class _Word:
    name: str
    number: int
    # If not, it has only what changed since the word before.
    is_whole: bool
    streams: dict[str, int]
    # Each with its token and its age, which needs no clocks to agree.
    reports: list[tuple[Presence, str, float]]


@dataclass(slots=True)
class _Peer:
    name: str
    heard_at: float = 0
    asked_at: float = 0
    # Of its last word, while none has been missed.
    number: int | None = None
    streams: dict[str, int] = field(default_factory=dict)
    # Those that were connected to it when it fell silent, and have not turned up since.
    stranded: set[str] = field(default_factory=set)


class SharedRoster(Roster):
    def __init__(self, wire: Wire) -> None:
        """Raises CannotStart."""
        super().__init__()
        self._wire, self.name = wire, f"{socket.gethostname()}:{os.getpid()}"
        self._own_streams = Counter[str]()
        self._reports: Recent[str, tuple[Presence, str, float]] = Recent(_REPORTS)
        self._moved, self._reported = set[str](), set[str]()
        self._peers: dict[str, _Peer] = {}
        self._number, self._is_wanted_whole = 0, True
        self._words: queue.SimpleQueue[tuple[str, bytes] | None] = queue.SimpleQueue()
        self._echoed_at = time.monotonic()
        wire.listen("roster", lambda node, _, word: self._words.put((node, word)))
        wire.listen("whole_roster", lambda *_: setattr(self, "_is_wanted_whole", True))
        self._thread = threading.Thread(target=self._run, name="loopstop-roster", daemon=True)
        self._thread.start()

    @contextmanager
    def connected(self, name: str) -> Iterator[None]:
        self._note_stream(name, 1)
        try:
            with super().connected(name):
                yield
        finally:
            self._note_stream(name, -1)

    def note_presence(self, presence: Presence, token: str) -> None:
        super().note_presence(presence, token)
        with self._lock:
            self._reports[presence.process] = presence, token, time.time()
            self._reported.add(presence.process)

    def present(self) -> dict[str, str]:
        """The nodes that are worth asking, this one included, with their names."""
        since = time.monotonic() - _SILENT_SECONDS
        others = {node: peer.name for node, peer in list(self._peers.items()) if peer.heard_at > since}
        return others | {self._wire.node: self.name}

    def absent(self) -> dict[str, str]:
        """The nodes whose agents or sessions this roster may lack, with their names."""
        if (since := time.monotonic() - _SILENT_SECONDS) > self._echoed_at:
            return {self._wire.node: f"{self.name}, which does not reach NATS"}
        peers = list(self._peers.items())
        return {node: peer.name for node, peer in peers if peer.heard_at <= since or peer.number is None}

    def close(self) -> None:
        self._words.put(None)
        self._thread.join()

    def _note_stream(self, name: str, change: int) -> None:
        with self._lock:
            self._own_streams[name] += change
            if not self._own_streams[name]:
                del self._own_streams[name]
            self._moved.add(name)

    def _run(self) -> None:
        due = 0.0
        while True:
            if time.monotonic() >= due:
                due = time.monotonic() + _TELL_SECONDS
                self._tell()
                self._mind_the_silent()
            with suppress(queue.Empty):
                if (heard := self._words.get(timeout=max(0, due - time.monotonic()))) is None:
                    self._tell()
                    return
                # What cannot be read leaves its node silent, and so absent.
                with suppress(ValueError):
                    self._take_in(*heard)

    def _tell(self) -> None:
        is_whole, self._is_wanted_whole, now = self._is_wanted_whole, False, time.time()
        with self._lock:
            moved, reported, self._moved, self._reported = self._moved, self._reported, set(), set()
            streams = {name: self._own_streams[name] for name in (self._own_streams if is_whole else moved)}
            known = [self._reports.get(name) for name in (self._reports if is_whole else reported)]
        reports = [
            (presence, token, now - at)
            for presence, token, at in filter(None, known)
            if now - at < MISSED_SECONDS or self.works_on(presence.process, "") != "gone"
        ]
        self._number += 1
        self._wire.tell("roster", pack(_Word, _Word(self.name, self._number, is_whole, streams, reports)))

    def _take_in(self, node: str, packed: bytes) -> None:
        now = time.monotonic()
        if node == self._wire.node:
            self._echoed_at = now
            return
        word = unpack(_Word, packed)
        peer = self._peers.get(node) or _Peer(word.name)
        peer.heard_at, self._peers[node] = now, peer
        self._set_streams(peer, (dict.fromkeys(peer.streams, 0) if word.is_whole else {}) | word.streams)
        for presence, token, age in word.reports:
            self._take_report(presence, token, time.time() - age)
        if word.is_whole or peer.number == word.number - 1:
            peer.number = word.number
            peer.stranded.clear()
            return
        peer.number = None
        if now - peer.asked_at > 1:
            peer.asked_at = now
            self._wire.tell("whole_roster", b"", node)

    def _take_report(self, presence: Presence, token: str, at: float) -> None:
        with self._lock:
            known, process = self._reports.get(presence.process), self._processes.get(presence.process)
            if known and known[2] >= at:
                return
            self._reports[presence.process] = presence, token, at
            heard_at = max(at, process.heard_at if process else 0)
            self._take_presence(presence, token).heard_at = heard_at

    def _set_streams(self, peer: _Peer, streams: dict[str, int]) -> None:
        with self._lock:
            for name, count in streams.items():
                if change := count - peer.streams.pop(name, 0):
                    process = self._heard(name)
                    process.streams = max(0, process.streams + change)
                if count:
                    peer.streams[name] = count

    def _mind_the_silent(self) -> None:
        for node, peer in list(self._peers.items()):
            if (silence := time.monotonic() - peer.heard_at) < _SILENT_SECONDS:
                continue
            peer.number = None
            peer.stranded.update(peer.streams)
            self._set_streams(peer, dict.fromkeys(peer.streams, 0))
            with self._lock:
                processes = filter(None, map(self._processes.get, peer.stranded))
                peer.stranded = {one.name for one in processes if not (one.streams or one.has_left)}
            if silence > (MISSED_SECONDS if peer.stranded else _TAKE_OVER_SECONDS):
                del self._peers[node]
