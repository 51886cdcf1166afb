"""Sending notices. Each receiver has a thread and a bounded queue, so none can hold up a kill."""

import base64
import hmac
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

import orjson
import requests

from loopstop._internal.addresses import is_loopback
from loopstop._internal.outbox import Outbox
from loopstop._internal.settings import checked_url
from loopstop_api import notices
from loopstop_api.notices import Notice
from loopstop_detection.text import digest
from loopstop_processor.errors import CannotStart

logger = logging.getLogger("loopstop.webhooks")

# Slack takes about one message a second.
_GROUPING_SECONDS = 2.0
_ANSWER_SECONDS = 5
_SHORTEST_KEY = 24

# The body and the headers for some notices.
_Encode = Callable[[list[Notice]], tuple[bytes, dict[str, str]]]


@dataclass(frozen=True, repr=False)
class WebhookSettings:
    url: str = ""
    key: bytes = b""
    slack_url: str = ""
    public_url: str = ""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        """Raises CannotStart. A webhook's URL is often a secret itself, and is never quoted."""
        url, slack_url, public_url = (
            _url(environment, f"LOOPSTOP_{name}_URL") for name in ("WEBHOOK", "SLACK", "PUBLIC")
        )
        try:
            secret = environment.get("LOOPSTOP_WEBHOOK_SECRET", "").removeprefix("whsec_")
            key = base64.b64decode(secret, validate=True)
        except ValueError:
            key = b""
        if url and len(key) < _SHORTEST_KEY:
            raise CannotStart(
                f"LOOPSTOP_WEBHOOK_URL needs LOOPSTOP_WEBHOOK_SECRET, {_SHORTEST_KEY} bytes or more in "
                "base64: try `openssl rand -base64 32`"
            )
        return cls(url, key, slack_url, public_url.rstrip("/"))


def _url(environment: Mapping[str, str], variable: str) -> str:
    url = environment.get(variable, "")
    try:
        if url:
            checked_url(url)
    except ValueError:
        raise CannotStart(f"{variable} must be an http:// or https:// URL") from None
    return url


class Webhooks:
    def __init__(self, settings: WebhookSettings) -> None:
        self._key = settings.key
        wanted = (("the webhook", settings.url, self._signed), ("Slack", settings.slack_url, _slack))
        self._outboxes = [
            Outbox(f"notices for {name}", _Receiver(name, url, encode).deliver, _GROUPING_SECONDS)
            for name, url, encode in wanted
            if url
        ]

    def close(self) -> None:
        deadline = time.monotonic() + _GROUPING_SECONDS + _ANSWER_SECONDS
        for outbox in self._outboxes:
            outbox.close()
        for outbox in self._outboxes:
            outbox.wait(deadline)

    def send(self, notice: Notice) -> None:
        for outbox in self._outboxes:
            outbox.put(notice, len(notice.model_dump_json()))

    def _signed(self, batch: list[Notice]) -> tuple[bytes, dict[str, str]]:
        """As Standard Webhooks has it, so that its libraries can check the signature."""
        body = orjson.dumps(
            {"type": "loopstop.notices", "data": [one.model_dump(mode="json") for one in batch]}
        )
        name, at = f"msg_{digest(*(one.id for one in batch)):016x}", str(int(time.time()))
        signature = base64.b64encode(
            hmac.digest(self._key, f"{name}.{at}.".encode() + body, "sha256")
        ).decode()
        return body, {"webhook-id": name, "webhook-timestamp": at, "webhook-signature": f"v1,{signature}"}


def _slack(batch: list[Notice]) -> tuple[bytes, dict[str, str]]:
    return orjson.dumps(notices.for_slack(batch)), {}


class _Receiver:
    def __init__(self, name: str, url: str, encode: _Encode) -> None:
        self._name = name
        self._url = url
        self._encode = encode
        self._trouble = ""
        self._http = requests.Session()
        self._http.trust_env = not is_loopback(urlsplit(url).hostname or "")
        self._http.headers["Content-Type"] = "application/json"

    def deliver(self, batch: list[Notice]) -> bool:
        """Returns False to have the batch tried again."""
        body, headers = self._encode(batch)
        try:
            with self._http.post(
                self._url, body, headers=headers, timeout=_ANSWER_SECONDS, allow_redirects=False, stream=True
            ) as response:
                status = response.status_code
            again = status in (408, 429) or status >= 500
            trouble = f"it answered {status}" if status >= 300 else ""
        except requests.RequestException as error:
            again, trouble = True, type(error).__name__
        if trouble and trouble != self._trouble:
            fate = "wait to be sent again" if again else "are dropped"
            logger.warning("Notices for %s %s: %s.", self._name, fate, trouble)
        self._trouble = trouble
        return not again
