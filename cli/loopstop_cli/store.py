"""A server's stored sessions, as the commands that work on history reach them."""

import json
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, NamedTuple

from loopstop._internal.client import ServerError
from loopstop_cli.meter import Meter
from loopstop_cli.recording import Recording
from loopstop_cli.remote import client_for, failure_of
from loopstop_cli.terminal import Failure
from loopstop_detection.dialects import read_step
from loopstop_detection.findings import Finding
from loopstop_detection.policy import Policy, PolicyError, parse_policy
from loopstop_processor.errors import BadTrace
from loopstop_processor.otlp.batch import from_protobuf
from loopstop_processor.otlp.limits import Limits

_WAITS = (0.2, 0.5, 1, 2, 4, 8, 15, 30)
_ANSWER_SECONDS = 300
_PAGE = 200


class UnknownSession(Failure):
    pass


class Listed(NamedTuple):
    session_id: str
    has_findings: bool


class Store:
    """Waits out a server that is full or restarting. Every request here is safe to send again."""

    def __init__(self, url: str | None, meter: Meter) -> None:
        self._client = client_for(url)
        self._meter = meter
        self._has_answered = False

    def policy(self) -> Policy:
        try:
            return parse_policy(self._json("GET", "/policy")["text"].encode())
        except PolicyError as error:
            raise Failure(f"this version of Loopstop cannot read the server's policy: {error}") from None

    def sessions(self, since_seconds: float | None, service: str | None) -> Iterator[Listed]:
        """The latest first, a page at a time."""
        query, began = {"service": service, "limit": _PAGE}, time.monotonic()
        while True:
            # The window must not close behind work that is slow.
            window = {"since_seconds": since_seconds and since_seconds + time.monotonic() - began}
            page = self._json("GET", "/sessions", params=query | window)
            yield from (Listed(row["session_id"], row["live_verdict"] != "ok") for row in page)
            if len(page) < _PAGE:
                return
            query["before"] = page[-1]["cursor"]

    def spans(self, session: str) -> bytes:
        try:
            return self._request("GET", "/spans", params={"session": session})
        except Failure as failure:
            if getattr(failure.__context__, "status", None) == HTTPStatus.NOT_FOUND:
                raise UnknownSession(str(failure)) from None
            raise

    def recording(self, session: str, has_findings: bool = True) -> Recording:
        """For a session that is listed with no findings, orders are fetched only if it was stopped."""
        try:
            body = self.spans(session)
            steps = [read_step(one.span) for one in from_protobuf(body, Limits.of_recording(len(body))).spans]
        except BadTrace:
            raise self._stranger() from None
        if not has_findings and not any(step.stop for step in steps):
            return Recording(session, steps)
        record = self._json("GET", "/enforcement", params={"session": session})
        findings = [Finding.model_validate(one) for one in record["live_findings"]]
        return Recording(record["session_id"], steps, findings, record["orders"])

    def add(self, request: bytes, session: str | None = None, judge: bool | None = None) -> dict[str, int]:
        headers, query = {"Content-Type": "application/x-protobuf"}, {"session": session, "judge": judge}
        return dict(self._json("POST", "/imports", data=request, headers=headers, params=query))

    def _json(self, method: str, path: str, **options: Any) -> Any:
        try:
            return json.loads(self._request(method, path, **options))
        except ValueError:
            raise self._stranger() from None

    def _request(self, method: str, path: str, **options: Any) -> bytes:
        waits = iter(_WAITS)
        while True:
            try:
                response = self._client.request(method, f"/api/v1{path}", _ANSWER_SECONDS, **options)
                self._has_answered = True
                return response.content
            except ServerError as error:
                # Silence from the start is more likely a wrong address than a restart.
                if not (error.may_pass and (error.status or self._has_answered) and (wait := next(waits, 0))):
                    raise failure_of(error) from None
                self._meter.show(f"Trying again in {wait:g} s: {error}")
            time.sleep(wait)

    def _stranger(self) -> Failure:
        return Failure(f"what answers at {self._client.url} is not Loopstop")
