"""Requests that arrive: ASGI, WSGI, aiohttp and `http.server`."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

from loopstop._internal import lifecycle
from loopstop._internal.belonging import Belonging
from loopstop._internal.carriers.fields import by_name
from loopstop._internal.carriers.incoming import Request
from loopstop._internal.stepping import stepped

_SEEN = "loopstop.seen"
_UNTIL_ANSWERED = "_loopstop_until_answered"


def install_starlette(module: ModuleType) -> None:
    wrap_function_wrapper(module.Starlette, "__call__", _asgi)


def install_django_asgi(module: ModuleType) -> None:
    wrap_function_wrapper(module.ASGIHandler, "__call__", _asgi)


def install_django_wsgi(module: ModuleType) -> None:
    wrap_function_wrapper(module.WSGIHandler, "__call__", _wsgi)


def install_flask(module: ModuleType) -> None:
    wrap_function_wrapper(module.Flask, "__call__", _wsgi)


def install_aiohttp(module: ModuleType) -> None:
    wrap_function_wrapper(module.Application, "_handle", _aiohttp)


def install_http_server(module: ModuleType) -> None:
    wrap_function_wrapper(module.BaseHTTPRequestHandler, "handle_one_request", _handle_one_request)
    wrap_function_wrapper(module.BaseHTTPRequestHandler, "parse_request", _parse_request)


def _asgi(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    # Not a coroutine itself: uvicorn tells an app from a factory by the TypeError of a bare call.
    scope = args[0] if args else kwargs.get("scope", {})
    # One app may be mounted in another.
    if scope.get("type") not in ("http", "websocket") or _SEEN in scope or lifecycle.is_disabled():
        return wrapped(*args, **kwargs)
    scope[_SEEN] = True
    return _answer(scope, lambda: wrapped(*args, **kwargs))


async def _answer(scope: Any, app: Callable[[], Awaitable[object]]) -> object:
    def describe() -> tuple[str, dict[str, str]]:
        return (scope.get("client") or [""])[0], by_name(scope.get("headers", ()))

    # On a connection that is kept alive, asyncio can start a request in the context of the one before.
    with Request(describe, is_fresh=Belonging.here().in_request).whole():
        return await app()


def _wsgi(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if lifecycle.is_disabled():
        return wrapped(*args, **kwargs)

    def describe() -> tuple[str, dict[str, str]]:
        environ = args[0] if args else kwargs["environ"]
        headers = ((key[5:].replace("_", "-"), environ[key]) for key in environ if key.startswith("HTTP_"))
        return environ.get("REMOTE_ADDR") or "", by_name(headers)

    request = Request(describe)
    try:
        with request.inside():
            body = wrapped(*args, **kwargs)
    except BaseException:
        request.end()
        raise
    return _Body(body, request) if request.joined else body


class _Body:
    """A WSGI server reads the response after the app has returned, and the agent may only run then."""

    def __init__(self, body: Iterable[bytes], request: Request) -> None:
        self._body, self._request = body, request

    def __iter__(self) -> Iterator[bytes]:
        # Through a generator of our own, since the body is to be closed only once.
        return stepped(lambda: (chunk for chunk in self._body), self._request.inside)

    def close(self) -> None:
        with self._request.whole():
            getattr(self._body, "close", lambda: None)()


async def _aiohttp(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if lifecycle.is_disabled():
        return await wrapped(*args, **kwargs)
    with Request(lambda: (args[0].remote or "", by_name(args[0].headers.items())), is_fresh=True).whole():
        return await wrapped(*args, **kwargs)


def _handle_one_request(wrapped: Any, handler: Any, args: Any, kwargs: Any) -> Any:
    with ExitStack() as until_answered:
        vars(handler)[_UNTIL_ANSWERED] = until_answered
        return wrapped(*args, **kwargs)


def _parse_request(wrapped: Any, handler: Any, args: Any, kwargs: Any) -> Any:
    def describe() -> tuple[str, dict[str, str]]:
        address = handler.client_address
        return address[0] if isinstance(address, tuple) else "", by_name(handler.headers.items())

    is_sound = wrapped(*args, **kwargs)
    until_answered = vars(handler).pop(_UNTIL_ANSWERED, None)
    if is_sound and until_answered and not lifecycle.is_disabled():
        until_answered.enter_context(Request(describe, is_fresh=True).whole())
    return is_sound
