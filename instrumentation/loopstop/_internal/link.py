"""All that passes between this process and the server: spans out, orders in, acknowledgements out."""

import time
from collections.abc import Callable
from typing import Any, Literal

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from loopstop._internal.client import Client, ServerError
from loopstop._internal.errors import warn_once
from loopstop._internal.order_feed import OrderFeed
from loopstop._internal.outbox import Outbox
from loopstop._internal.privacy.export import Outgoing
from loopstop._internal.settings import Settings
from loopstop_detection.orders import Order
from loopstop_detection.presence import Acknowledgement

FIRST_WAIT_SECONDS = 1.0
_ACKNOWLEDGEMENT_BYTES = 1024
_SPAN_OVERHEAD_BYTES = 2048


class Link:
    def __init__(
        self,
        settings: Settings,
        process: str,
        holds_session: Callable[[str], bool],
        parent: "Link | None",
        on_policy: Callable[[object], None],
    ) -> None:
        assert settings.url
        self._settings = settings
        self._process = process
        self._holds_session = holds_session
        self._wait_until: float | None = None
        self.on_order: Callable[[], None] = lambda: None
        # A connection and a thread each, so that no order or acknowledgement queues behind spans.
        self._span_client = Client(settings.url, settings.token)
        self._control_client = Client(settings.url, settings.token)
        self.feed: OrderFeed = OrderFeed(Client(settings.url, settings.token), self._received, self._report)
        self._spans: Outbox[Outgoing] = Outbox("spans for the server", self._send_spans)
        self._acknowledgements: Outbox[Acknowledgement] = Outbox(
            "acknowledgements", self._send_acknowledgements
        )
        self.feed.on_policy = on_policy
        self.feed.start(parent.feed if parent else None)

    def send(self, outgoing: Outgoing) -> None:
        self._spans.put(outgoing, outgoing.characters() + _SPAN_OVERHEAD_BYTES)

    def seconds_to_wait(self) -> float:
        """How long a gate may still wait for the standing orders. The time is granted once."""
        if self.feed.tried.is_set():
            return 0
        self._wait_until = self._wait_until or time.monotonic() + FIRST_WAIT_SECONDS
        return max(0, self._wait_until - time.monotonic())

    def acknowledge(self, order: Order, state: Literal["received", "stopped"], session: str = "") -> None:
        acknowledgement = Acknowledgement(
            order=order.id,
            state=state,
            process=self._process,
            service=self._settings.service,
            session=session,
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

    def _received(self, order: Order) -> None:
        match = order.match
        if match.service in (None, self._settings.service) and (
            match.session is None or self._holds_session(match.session)
        ):
            self.acknowledge(order, "received")
        self.on_order()

    def _send_spans(self, batch: list[Outgoing]) -> bool:
        if self._settings.url_is_default:
            # Any OpenTelemetry backend may hold that port. Prompts go there only once it proves to be ours.
            self.feed.tried.wait(FIRST_WAIT_SECONDS)
            if not self.feed.ever_connected:
                return True
        body = encode_spans([span for outgoing in batch if (span := outgoing.span())]).SerializeToString()
        headers = {"Content-Type": "application/x-protobuf"}
        return self._post(self._span_client, "/v1/traces", data=body, headers=headers)

    def _send_acknowledgements(self, batch: list[Acknowledgement]) -> bool:
        body = [acknowledgement.model_dump() for acknowledgement in batch]
        return self._post(self._control_client, "/api/v1/acknowledgements", json=body)

    def _post(self, client: Client, path: str, **options: Any) -> bool:
        try:
            client.request("POST", path, seconds=10, **options)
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
