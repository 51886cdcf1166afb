"""All that passes between this process and the server: spans out, orders in, acknowledgements out."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from loopstop._internal.client import ServerError
from loopstop._internal.errors import warn_once
from loopstop._internal.order_feed import OrderFeed
from loopstop._internal.outbox import Outbox
from loopstop._internal.privacy.export import Outgoing
from loopstop._internal.servers import Line, Servers
from loopstop._internal.settings import Settings
from loopstop_detection.matches import Subject, as_word
from loopstop_detection.orders import Order
from loopstop_detection.presence import Acknowledgement, Presence, Work
from loopstop_detection.text import encodable

FIRST_WAIT_SECONDS = 1.0
# A fleet that answered an order all at once would be in the way of the next.
ACKNOWLEDGEMENT_SECONDS = (0.02, 0.3)
_ACKNOWLEDGEMENT_BYTES = 1024
_SPAN_OVERHEAD_BYTES = 2048


class Link:
    def __init__(
        self, settings: Settings, process: str, subject: Subject, holds_session: Callable[[str], bool]
    ) -> None:
        """`subject` is the process as an order sees it. Nothing is heard until `feed` is started."""
        assert settings.urls
        self._settings = settings
        self._process = process
        self._subject = subject
        self._holds_session = holds_session
        self._wait_until: float | None = None
        self.on_change: Callable[[list[Order]], None] = lambda _: None
        self.servers = Servers(settings.urls, settings.token)
        # A connection and a thread each, so that no order or acknowledgement queues behind spans.
        self._span_line, self._control_line = Line(self.servers), Line(self.servers)
        self._presence_line = Line(self.servers)
        self.feed: OrderFeed = OrderFeed(
            self.servers, process, lambda orders: self.on_change(orders), self._report
        )
        self._spans: Outbox[Outgoing] = Outbox("spans for the server", self._send_spans)
        self._acknowledgements: Outbox[Acknowledgement] = Outbox(
            "acknowledgements",
            self._send_acknowledgements,
            secrets.SystemRandom().uniform(*ACKNOWLEDGEMENT_SECONDS),
        )

    def subject(self) -> Subject:
        if self._subject.token != self.feed.token:
            self._subject = replace(self._subject, token=self.feed.token)
        return self._subject

    def is_concerned(self, order: Order) -> bool:
        """Whether the server is to hear that this process holds the order, even if it reaches no work yet."""
        match = order.match
        return match.fits_process(self._subject) and (not match.session or self._holds_session(match.session))

    def policy_version(self) -> int | None:
        return None if self._settings.own_policy else self._settings.followed.version

    def present(self, work: Sequence[Work], leaving: bool) -> bool:
        """For one thread. Returns False if it should be tried again."""
        resource = {encodable(key): encodable(as_word(v)) for key, v in self._subject.resource.items()}
        presence = Presence(
            process=self._process,
            service=encodable(self._subject.service),
            resource=resource,
            work=tuple(work),
            policy_version=self.policy_version(),
            leaving=leaving,
        )
        try:
            # It belongs with the push stream, whose loss is reported, and is told again when that moves.
            self._presence_line.request_at_home("POST", "/api/v1/presence", 10, json=presence.model_dump())
        except ServerError as error:
            if not (error.may_pass and self.servers.are_several):
                self._report(str(error))
            return not error.may_pass
        return True

    def may_start(self, subject: Subject) -> bool:
        """Ask the server, for a second at most. With no answer, the order that made us ask holds."""
        asked = {"session": subject.session, "agent": subject.agent, "service": subject.service}
        try:
            if self.feed.connected:
                params = asked | {"run": subject.run}
                with closing(Line(self.servers)) as line:
                    answer = line.request("GET", "/api/v1/check", FIRST_WAIT_SECONDS, params=params).json()
                return answer["allow"] is True
        except (ServerError, ValueError) as error:
            self._report(str(error))
        return False

    def send(self, outgoing: Outgoing) -> None:
        self._spans.put(outgoing, outgoing.characters() + _SPAN_OVERHEAD_BYTES)

    def seconds_to_wait(self) -> float:
        """How long a gate may still wait for the standing orders. The time is granted once."""
        if self.feed.tried.is_set():
            return 0
        self._wait_until = self._wait_until or time.monotonic() + FIRST_WAIT_SECONDS
        return max(0, self._wait_until - time.monotonic())

    def acknowledge(
        self, order: Order, state: Literal["received", "waiting", "stopped", "ended"], session: str = ""
    ) -> None:
        acknowledgement = Acknowledgement(
            order=order.id,
            state=state,
            process=self._process,
            service=self._settings.service,
            session=session,
            clock_ns=time.time_ns(),
        )
        self._acknowledgements.put(acknowledgement, _ACKNOWLEDGEMENT_BYTES)

    def close(self, deadline: float) -> None:
        self.feed.close()
        self._spans.close()
        self._acknowledgements.close()
        # A server that never answered is not waited for a second time.
        if self.feed.ever_connected or self.seconds_to_wait():
            self._acknowledgements.wait(deadline)
            self._spans.wait(deadline)

    def _send_spans(self, batch: list[Outgoing]) -> bool:
        if self._settings.url_is_default or self.servers.are_several:
            self.feed.tried.wait(FIRST_WAIT_SECONDS)
        # Any OpenTelemetry backend may hold the default port. It gets prompts only once it proves to be ours.
        if self._settings.url_is_default and not self.feed.ever_connected:
            return True
        body = encode_spans([span for outgoing in batch if (span := outgoing.span())]).SerializeToString()
        headers = {"Content-Type": "application/x-protobuf"}
        return self._post(self._span_line, "/v1/traces", data=body, headers=headers)

    def _send_acknowledgements(self, batch: list[Acknowledgement]) -> bool:
        body = [acknowledgement.model_dump() for acknowledgement in batch]
        return self._post(self._control_line, "/api/v1/acknowledgements", json=body)

    def _post(self, line: Line, path: str, **options: Any) -> bool:
        try:
            line.request("POST", path, seconds=10, **options)
        except ServerError as error:
            self._report(str(error))
            return not error.may_pass
        return True

    def _report(self, trouble: str) -> None:
        if self.feed.ever_connected or not self._settings.url_is_default:
            then = (
                "Agents are refused until it is back"
                if self._settings.fail_closed
                else "Local detection goes on"
            )
            warn_once("server", f"Loopstop cannot use its server: {trouble}. {then}.")
