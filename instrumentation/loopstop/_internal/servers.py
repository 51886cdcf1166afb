"""The nodes of one cluster, or the one server, and how to find which of them answers."""

import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import requests

from loopstop._internal.client import Client, ServerError

# Every server is tried within this time, which leaves the first gate half of its second.
_RACE_SECONDS = 0.5
_HEAD_START_SECONDS = 0.25
# Spans that move on after this long still come before the server takes them for a gap.
_PATIENCE_SECONDS = 2.0
_SHUNNED_SECONDS = 30.0
_READY_SECONDS = 5.0
_FAULTS_OF_THE_REQUEST = (400, 413, 415, 422)


class Servers:
    """Each process has them in an order of its own, which spreads a fleet, also after a failure."""

    def __init__(self, urls: Sequence[str], token: str | None) -> None:
        self._urls = secrets.SystemRandom().sample(urls, len(urls))
        self._token = token
        self.are_several = len(urls) > 1
        # The one that last won a race.
        self.home = self._urls[0]

    def from_home(self) -> list[str]:
        at = self._urls.index(self.home)
        return self._urls[at:] + self._urls[:at]

    def client(self, url: str) -> Client:
        return Client(url, self._token)

    def race(self, urls: Sequence[str], ask: Callable[[Client], requests.Response]) -> requests.Response:
        """The first good answer, whose server becomes `home`. Raises ServerError when all have failed.

        Each is asked as soon as the one before it has failed, or has had its head start.
        """
        outcomes: queue.SimpleQueue[tuple[str, requests.Response] | ServerError] = queue.SimpleQueue()
        first, failures = threading.Lock(), list[ServerError]()

        def run(url: str) -> None:
            try:
                with closing(self.client(url)) as client:
                    response = ask(client)
            except Exception as error:
                outcomes.put(error if isinstance(error, ServerError) else ServerError(f"cannot ask {url}"))
            else:
                if first.acquire(blocking=False):
                    outcomes.put((url, response))
                else:
                    response.close()

        untried, head_start = list(urls), min(_HEAD_START_SECONDS, _RACE_SECONDS / max(1, len(urls) - 1))
        while len(failures) < len(urls):
            if untried:
                _start(run, untried.pop(0), on_a_thread=len(urls) > 1)
            with suppress(queue.Empty):
                outcome = outcomes.get(timeout=head_start if untried else None)
                if not isinstance(outcome, ServerError):
                    self.home, response = outcome
                    return response
                failures.append(outcome)
        raise _together(failures)


class Errands:
    """For commands, whose requests may rightly take long. Each first finds a server that is ready."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers

    @property
    def url(self) -> str:
        return self._servers.home

    def request(self, method: str, path: str, seconds: float = 30, **options: Any) -> requests.Response:
        """A server that was left may yet act on the request. Raises ServerError."""
        servers, urls, failures = self._servers, self._servers.from_home(), list[ServerError]()
        while urls:
            try:
                if servers.are_several:
                    servers.race(urls, lambda client: client.request("GET", "/readyz", _READY_SECONDS))
            except ServerError as error:
                raise _together([*failures, error]) from None
            try:
                with closing(servers.client(servers.home)) as client:
                    return client.request(method, path, seconds, **options)
            except ServerError as error:
                if not error.may_pass:
                    raise
                failures.append(error)
                urls.remove(servers.home)
        raise _together(failures)


class Line:
    """Requests that any server can take, for one thread. They go home, and elsewhere if that fails.

    Each line keeps its own count of failures, so a node that is too full for spans still gives orders.
    """

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._clients = {url: servers.client(url) for url in servers.from_home()}
        self._failed_at: dict[str, float] = {}

    def request(self, method: str, path: str, seconds: float, **options: Any) -> requests.Response:
        """All tries share `seconds`. A server that was left may yet act on it. Raises ServerError."""
        now, failures = time.monotonic(), list[ServerError]()
        self._failed_at = {url: at for url, at in self._failed_at.items() if now - at < _SHUNNED_SECONDS}
        urls = sorted(self._servers.from_home(), key=lambda url: self._failed_at.get(url, 0))
        deadline = now + seconds
        for url in urls:
            if (left := deadline - time.monotonic()) <= 0 and failures:
                break
            # When all are slow, haste would only multiply their load.
            is_patient = url == urls[-1] or url in self._failed_at
            try:
                allowed = max(0.01, left if is_patient else min(_PATIENCE_SECONDS, left / 2))
                response = self._clients[url].request(method, path, allowed, **options)
            except ServerError as error:
                if error.status in _FAULTS_OF_THE_REQUEST:
                    raise
                self._failed_at[url] = time.monotonic()
                failures.append(error)
            else:
                self._failed_at.pop(url, None)
                return response
        raise _together(failures)

    def request_at_home(self, method: str, path: str, seconds: float, **options: Any) -> requests.Response:
        allowed = min(seconds, _PATIENCE_SECONDS) if self._servers.are_several else seconds
        return self._clients[self._servers.home].request(method, path, allowed, **options)

    def close(self) -> None:
        for client in self._clients.values():
            client.close()


def _start(run: Callable[[str], None], url: str, on_a_thread: bool) -> None:
    if on_a_thread:
        # An interpreter that is ending starts none.
        with suppress(RuntimeError):
            threading.Thread(target=run, args=(url,), name="loopstop connecting", daemon=True).start()
            return
    run(url)


def _together(failures: Sequence[ServerError]) -> ServerError:
    """It may pass if one of them may: a node that is set up wrongly must not cost what another would take."""
    telling = max(failures, key=lambda failure: (failure.may_pass, failure.status is not None))
    return ServerError("; ".join(dict.fromkeys(map(str, failures))), telling.status)
