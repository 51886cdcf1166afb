"""Who is at work now: the processes that report it, and the senders that only their spans tell of."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from loopstop_detection.clocks import latest
from loopstop_detection.matches import Subject
from loopstop_detection.presence import Presence
from loopstop_detection.recent import Recent, keep
from loopstop_detection.span import Attributes
from loopstop_detection.step import Step

_PROCESSES = 50_000
_SESSIONS = 50_000
_AGENTS_A_SESSION = 64
# A process with work repeats its report every 20 s. A machine that vanishes leaves its connection open.
_STALE_SECONDS = 60
# An agent that has lost its server tries again within 4 s, and then reports.
_RETURN_SECONDS = 6


@dataclass(slots=True)
class Process:
    name: str
    subject: Subject = field(default_factory=Subject)
    work: tuple[Subject, ...] = ()
    sessions: frozenset[str] = frozenset()
    streams: int = 0
    heard_at: float = 0
    policy_version: int | None = None
    has_reported: bool = False
    has_left: bool = False

    def is_in_touch(self, now: float) -> bool:
        is_stale = bool(self.work) and now - self.heard_at > _STALE_SECONDS
        return self.streams > 0 and not self.has_left and not is_stale


@dataclass(slots=True)
class Sighting:
    """The latest call of one agent in one process."""

    subject: Subject
    process: str
    has_library: bool
    heard_at: float = 0
    # By the sender's clock.
    start_ns: int = 0
    # Whether it has asked `check`, and been told to stop.
    was_denied: bool = False


class Roster:
    """Safe to share between threads. It is kept in memory, since agents fill it again when they reconnect."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Until then, a process that is not in here may just be on its way back.
        self.whole_at = time.time() + _RETURN_SECONDS
        # In a cluster, the nodes that may know of more.
        self.absent_nodes: list[str] = []
        self._processes: Recent[str, Process] = Recent(_PROCESSES)
        self._sightings: Recent[str, dict[tuple[str, tuple[str, ...]], Sighting]] = Recent(_SESSIONS)

    @contextmanager
    def connected(self, name: str) -> Iterator[None]:
        with self._lock:
            process = self._heard(name)
            process.streams += 1
        try:
            yield
        finally:
            with self._lock:
                process.streams -= 1
                process.heard_at = time.time()

    def note_presence(self, presence: Presence, token: str) -> None:
        with self._lock:
            self._take_presence(presence, token)

    def note_call(self, session: str, step: Step, resource: Attributes) -> None:
        path = step.stamp.agent_path if step.stamp else (step.agent,) if step.agent else ()
        run = step.stamp.run if step.stamp else ""
        with self._lock:
            agents = self._sightings.fetch(session, dict)
            seen = agents.get(key := (step.process, path))
            if seen is None or seen.subject.run != run or step.user not in ("", seen.subject.user):
                subject = Subject(session, run, path, step.service, step.user, resource, token=step.token)
                seen = Sighting(subject, step.process, step.stamp is not None)
            seen.heard_at, seen.start_ns = time.time(), latest(seen.start_ns, step.start_ns)
            keep(agents, key, seen, _AGENTS_A_SESSION)

    def forget(self, sessions: set[str]) -> None:
        with self._lock:
            for session in sessions:
                self._sightings.pop(session, None)

    def note_denial(self, session: str) -> None:
        for sighting in self.sightings(session):
            sighting.was_denied = True

    def processes(self) -> dict[str, Process]:
        with self._lock:
            return dict(self._processes)

    def sightings(self, session: str) -> list[Sighting]:
        """The latest last."""
        with self._lock:
            return list(self._sightings.get(session, {}).values())

    def sessions_heard_since(self, since: float) -> list[str]:
        with self._lock:
            names = list(self._sightings)
        recent = []
        for name in reversed(names):
            if (seen := self.sightings(name)) and seen[-1].heard_at < since:
                break
            recent.append(name)
        return recent

    def works_on(self, name: str, session: str) -> Literal["yes", "no", "gone", "unknown"]:
        """By the process's last report, which may be a second old."""
        with self._lock:
            if (process := self._processes.get(name)) is None:
                return "unknown"
            if not process.is_in_touch(time.time()):
                return "gone"
            return "yes" if session in process.sessions else "no"

    def _take_presence(self, presence: Presence, token: str) -> Process:
        process = self._heard(presence.process)
        process.subject = Subject(service=presence.service, resource=presence.resource, token=token)
        process.work = tuple(replace(process.subject, **dict(one)) for one in presence.work)
        process.sessions, process.has_left = frozenset(one.session for one in process.work), presence.leaving
        process.policy_version, process.has_reported = presence.policy_version, True
        return process

    def _heard(self, name: str) -> Process:
        process = self._processes[name] = self._processes.get(name) or Process(name)
        process.heard_at = time.time()
        # Short-lived workers must not crowd out a process that is connected and idle.
        oldest = next(iter(self._processes.values()))
        if oldest.streams:
            self._processes.move_to_end(oldest.name)
        return process
