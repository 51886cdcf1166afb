"""HTTP to a Loopstop server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import requests
from opentelemetry import context

from loopstop._internal.addresses import is_loopback
from loopstop_detection.text import printable

_CONNECT_SECONDS = 3


class ServerError(Exception):
    """`status` is None when there was no answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status in (408, 429, 502, 503, 504)


class Client:
    """For one thread."""

    def __init__(self, url: str, token: str | None) -> None:
        self.url = url
        self._http = requests.Session()
        # A proxy from the environment cannot reach our loopback, and should not see the traces.
        self._http.trust_env = not is_loopback(urlsplit(url).hostname or "")
        self._http.verify = os.environ.get("REQUESTS_CA_BUNDLE") or True
        if token:
            self._http.headers["Authorization"] = f"Bearer {token}"

    def request(self, method: str, path: str, seconds: float = 30, **options: Any) -> requests.Response:
        """Raises ServerError for all but a success."""
        try:
            with _untraced():
                response = self._http.request(
                    method,
                    self.url + path,
                    timeout=(min(_CONNECT_SECONDS, seconds), seconds),
                    allow_redirects=False,
                    **options,
                )
        except requests.Timeout:
            raise ServerError(f"the server at {self.url} did not answer in time") from None
        except requests.exceptions.SSLError as error:
            raise ServerError(f"TLS to {self.url} failed: {error}") from None
        except requests.ConnectionError:
            raise ServerError(f"no server answers at {self.url}") from None
        except (requests.RequestException, UnicodeError) as error:
            # The error's own text may quote the token.
            raise ServerError(f"the request to {self.url} failed ({type(error).__name__})") from None
        if response.status_code >= 300:
            with response:
                raise ServerError(self._complaint(response), response.status_code)
        return response

    def close(self) -> None:
        self._http.close()

    def _complaint(self, response: requests.Response) -> str:
        try:
            return printable(str(response.json()["detail"]), 1000)
        except (ValueError, KeyError, TypeError, requests.RequestException):
            return (
                f"the server at {self.url} answered {response.status_code} {printable(response.reason or '')}"
            )


@contextmanager
def _untraced() -> Iterator[None]:
    """Keeps our own calls out of the host's traces, by the key that the SDK's exporters use."""
    token = context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
    try:
        yield
    finally:
        context.detach(token)
