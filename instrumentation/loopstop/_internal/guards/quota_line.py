"""Asking the server for turns, on a thread of its own, so that a caller can stop waiting at any time."""

import threading
import time
from collections import deque
from concurrent.futures import Future

from pydantic import TypeAdapter

from loopstop._internal.client import ServerError
from loopstop._internal.errors import warn_once
from loopstop._internal.servers import Line
from loopstop_detection.quotas import MOST_AT_ONCE, QuotaAnswer, QuotaRequest

ANSWER_SECONDS = 1.0
_PROBE_SECONDS = 2.0
_ANSWERS = TypeAdapter(list[QuotaAnswer])

# None if the server gave no answer.
Asked = Future[QuotaAnswer | None]


class QuotaLine:
    """After one failure nobody is made to wait, until a question in the background is answered in time."""

    def __init__(self, line: Line) -> None:
        self._line = line
        # A signal handler or a finalizer may call a tool on the thread that holds it.
        self._lock = threading.RLock()
        self._waiting: deque[tuple[QuotaRequest, Asked]] = deque()
        self._sending = False
        self._failed_at: float | None = None

    def ask(self, request: QuotaRequest) -> Asked | None:
        """None while the server is away."""
        with self._lock:
            if self._failed_at is not None:
                if time.monotonic() - self._failed_at >= _PROBE_SECONDS:
                    self._start()
                return None
            asked: Asked = Future()
            self._waiting.append((request, asked))
            self._start()
            return asked

    def failed(self, trouble: str) -> None:
        with self._lock:
            self._failed_at = time.monotonic()
            dropped, self._waiting = self._waiting, deque()
        for _, asked in dropped:
            asked.set_result(None)
        warn_once("quotas", f"Loopstop counts shared rate limits in this process for now: {trouble}.")

    def _start(self) -> None:
        if not self._sending:
            try:
                threading.Thread(target=self._run, name="loopstop quotas", daemon=True).start()
                self._sending = True
            except RuntimeError as error:
                self.failed(str(error))

    def _run(self) -> None:
        while True:
            with self._lock:
                # All who came during the last round trip share the next, so a crowd waits for two at most.
                batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), MOST_AT_ONCE))]
            for (_, asked), answer in zip(batch, self._send([request for request, _ in batch]), strict=True):
                asked.set_result(answer)
            with self._lock:
                if not self._waiting:
                    self._sending = False
                    return

    def _send(self, requests: list[QuotaRequest]) -> list[QuotaAnswer] | list[None]:
        began, body = time.monotonic(), [request.model_dump() for request in requests]
        try:
            response = self._line.request("POST", "/api/v1/quotas", ANSWER_SECONDS, json=body)
            answers = _ANSWERS.validate_json(response.content)
        except ServerError as error:
            self.failed(str(error))
        except ValueError:
            self.failed("the server's answer cannot be read")
        else:
            if len(answers) != len(requests) or time.monotonic() - began > ANSWER_SECONDS:
                self.failed("the server did not answer in time")
            else:
                if not requests:
                    self._failed_at = None
                return answers
        return [None] * len(requests)
