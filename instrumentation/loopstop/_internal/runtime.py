"""The parts of the library, wired together for one process."""

import os
import socket
import threading
import time
from pathlib import Path

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan

from loopstop._internal import recording
from loopstop._internal.conversations import Conversations, new_id
from loopstop._internal.errors import warn_once
from loopstop._internal.gate import Gate
from loopstop._internal.journal import Journal
from loopstop._internal.link import Link
from loopstop._internal.outbox import Outbox
from loopstop._internal.settings import Settings
from loopstop_detection import stamps

FLUSH_SECONDS = 2.0


class Runtime:
    def __init__(self, settings: Settings, owns_process: bool) -> None:
        self.settings = settings
        self.lock = threading.RLock()
        self.conversations = Conversations(settings.policy, settings.service)
        process = f"{socket.gethostname()}:{os.getpid()}:{new_id()[:4]}"
        resource = Resource.create(
            {
                "service.name": settings.service,
                "service.instance.id": process,
                stamps.MODE: settings.policy.mode,
            }
        )
        self._link = Link(settings, process, self.conversations.holds) if settings.url else None
        self._file = _recorder(settings.record) if settings.record else None
        outboxes = [outbox for outbox in (self._link.spans if self._link else None, self._file) if outbox]
        self.journal = Journal(self.lock, resource, outboxes, enforce=settings.policy.mode == "enforce")
        self.gate = Gate(settings, self.lock, self.journal, self._link, owns_process)

    def close(self) -> None:
        """Send what is left, for a short while at most."""
        deadline = time.monotonic() + FLUSH_SECONDS
        if self._file:
            self._file.close()
        if self._link:
            self._link.close(deadline)
        if self._file:
            self._file.wait(deadline + FLUSH_SECONDS)


def _recorder(path: Path) -> Outbox[ReadableSpan]:
    def append(spans: list[ReadableSpan]) -> bool:
        try:
            recording.append(path, encode_spans(spans))
        except OSError as error:
            warn_once("record", f"Loopstop cannot record to {path}: {error.strerror}.")
        return True

    return Outbox("spans for the recording", append)
