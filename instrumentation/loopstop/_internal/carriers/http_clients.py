"""Requests that leave: `http.client` is under requests and urllib, and httpcore is under httpx.

So low down, the host's own instrumentation has had its say, the host's request objects stay as they were,
and each hop of a redirect is judged by itself.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from wrapt import wrap_function_wrapper

from loopstop._internal.carriers import outgoing
from loopstop._internal.carriers.fields import by_name, text
from loopstop._internal.errors import shielded

_DRAFT = "_loopstop_draft"


def install_http_client(module: ModuleType) -> None:
    wrap_function_wrapper(module.HTTPConnection, "putrequest", _put_request)
    wrap_function_wrapper(module.HTTPConnection, "putheader", _put_header)
    wrap_function_wrapper(module.HTTPConnection, "endheaders", _end_headers)


def install_httpcore(module: ModuleType) -> None:
    wrap_function_wrapper(module.ConnectionPool, "handle_request", _handle_request)
    wrap_function_wrapper(module.AsyncConnectionPool, "handle_async_request", _handle_request)


def install_aiohttp(module: ModuleType) -> None:
    wrap_function_wrapper(module.ClientRequest, "send", _send)


@dataclass
class _Draft:
    """A request whose headers are being written, one at a time. Its baggage is held back until the end."""

    target: str
    headers: list[tuple[object, object]] = field(default_factory=list)


def _put_request(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    vars(connection).pop(_DRAFT, None)
    result = wrapped(*args, **kwargs)
    if outgoing.is_wanted():
        vars(connection)[_DRAFT] = _Draft(text(args[1] if len(args) > 1 else kwargs.get("url")))
    return result


def _put_header(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    if (draft := vars(connection).get(_DRAFT)) and len(args) == 2:
        draft.headers.append(args)
        if text(args[0]).lower() == "baggage":
            return None
    return wrapped(*args, **kwargs)


def _end_headers(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    if draft := vars(connection).pop(_DRAFT, None):
        changes: dict[str, str] = {}
        with shielded("reading a request's address"), suppress(ValueError):
            changes = outgoing.changes(*_destination(connection, draft.target), by_name(draft.headers))
        held_back = [header for header in draft.headers if text(header[0]).lower() == "baggage"]
        for name, value in [header for header in changes.items() if header[1]] if changes else held_back:
            connection.putheader(name, value)
    return wrapped(*args, **kwargs)


def _destination(connection: Any, target: str) -> tuple[str, int | None, str]:
    """A connection's own host may be a proxy."""
    if target.lower().startswith(("http://", "https://")):
        url = urlsplit(target)
        return url.hostname or "", url.port or 80, url.path
    if tunnel := getattr(connection, "_tunnel_host", None):
        return tunnel, connection._tunnel_port, target
    return connection.host, connection.port, target


def _handle_request(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if outgoing.is_wanted():
        with shielded("adding a session to a request"):
            request = args[0] if args else kwargs["request"]
            url, headers = request.url.origin, by_name(request.headers)
            changes = outgoing.changes(text(url.host), url.port, text(request.url.target), headers)
            request.headers = [
                *(header for header in request.headers if text(header[0]).lower() not in changes),
                *((name.encode(), value.encode("latin-1")) for name, value in changes.items() if value),
            ]
    return wrapped(*args, **kwargs)


def _send(wrapped: Any, request: Any, args: Any, kwargs: Any) -> Any:
    # A tunnel's own request goes to the proxy.
    if outgoing.is_wanted() and request.method != "CONNECT":
        with shielded("adding a session to a request"):
            url, headers = request.url, by_name(request.headers.items())
            for name, value in outgoing.changes(url.raw_host or "", url.port, url.path, headers).items():
                request.headers.popall(name, None)
                if value:
                    request.headers[name] = value
    return wrapped(*args, **kwargs)
