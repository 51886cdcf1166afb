"""The functions that `import loopstop` shows."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, TypeVar, overload

from loopstop._internal import lifecycle
from loopstop._internal.errors import AgentKilled, kill_within, shielded
from loopstop._internal.guards.limits import Limit, checked_limit

if TYPE_CHECKING:
    from loopstop._internal.guards.tool_guard import ToolGuard
    from loopstop._internal.tool_call import ToolCall

P = ParamSpec("P")
R = TypeVar("R")


def init(
    *,
    url: str | None = None,
    token: str | None = None,
    policy: str | os.PathLike[str] | None = None,
    service: str | None = None,
    observe: bool | None = None,
    record: str | os.PathLike[str] | None = None,
    fail_closed: bool | None = None,
    privacy: Literal["mask", "hash", "off"] | None = None,
    mask: Iterable[str | re.Pattern[str]] = (),
    signing_key: str | None = None,
    peers: Iterable[str] = (),
) -> None:
    """Trace this process's model calls, and stop its agents when they loop or are told to.

    What is not given comes from the environment. Raises ValueError for a setting that cannot work.

    Args:
        url: The server, or "off". By default, the one at 127.0.0.1:4318 is used if it is there.
        token: The server's token.
        policy: A preset's name or a TOML file. With none, the server's is followed, or else `default`.
        service: This program's name in reports and orders. By default, the script's name.
        observe: Report loops but stop none. An operator's order still holds.
        record: A file to add spans to, for `loopstop analyze`.
        fail_closed: Refuse all work while the server cannot be reached.
        privacy: What is exported: content with its secrets masked (the default), only hashes, or all of it.
        mask: Regular expressions for more secrets to mask.
        signing_key: Makes masks and hashes agree between processes. By default, each has a random one.
        peers: More hosts or networks that sessions may travel to and from. A leading `-` removes one.
    """
    if lifecycle.is_disabled():
        return
    from loopstop._internal import recording
    from loopstop._internal.settings import read_settings

    settings = read_settings(
        url, token, policy, service, observe, record, fail_closed, privacy, mask, signing_key, peers
    )
    if settings.record:
        recording.prepare(settings.record)
    lifecycle.configure(settings)


class Session:
    """What `loopstop.session()` returns, for one `with` or `async with`. Inside it, `id` is set."""

    __module__ = "loopstop"

    def __init__(self, session_id: str, user: str, agent: str, parent: Mapping[str, str] | None) -> None:
        self.id = session_id
        self._details = (user, agent, parent)
        self._close: Callable[[BaseException | None], None] | None = None

    def __enter__(self) -> Self:
        if lifecycle.is_disabled():
            return self
        with shielded("opening a session"):
            from loopstop._internal.belonging import current_scope
            from loopstop._internal.scopes import open_block

            self._outer = current_scope.get()
            self._scope, self._close = open_block(lifecycle.runtime(), self.id, *self._details)
            self.id = self._scope.session_id
            current_scope.set(self._scope)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        killed = kill_within(error)
        if self._close:
            from loopstop._internal.belonging import current_scope, is_left_elsewhere

            if not is_left_elsewhere(self._scope, error):
                # Not `reset`, which raises where a framework leaves the block in another context.
                current_scope.set(self._outer)
            with shielded("closing a session"):
                self._close(killed or error)
        if killed and not isinstance(error, AgentKilled):
            raise killed from None

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)


def session(
    id: str | None = None,  # noqa: A002
    user: str | None = None,
    *,
    agent: str | None = None,
    parent: Mapping[str, str] | None = None,
) -> Session:
    """Name the work in a `with` block, so that it can be found and stopped by that name.

    Args:
        id: The session. By default that of `parent` or of the block around this one, or else a new one.
        user: Whom the work is for.
        agent: Who does it. By default, the service.
        parent: The headers of a request that was sent with `context_headers()`. The work then belongs to
            the sender's session and run.
    """
    return Session(_text(id), _text(user), _text(agent), parent)


def context_headers() -> dict[str, str]:
    """Headers to send with work for another process, which gives them to `session(parent=...)`."""
    with shielded("making headers"):
        from loopstop._internal.carriers.headers import asked_for

        return {} if lifecycle.is_disabled() else asked_for(lifecycle.runtime())
    return {}


@overload
def tool(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def tool(
    *,
    name: str | None = None,
    max_calls: int | None = None,
    per_seconds: float | None = None,
    on_limit: Literal["wait", "raise"] | None = None,
    shared: bool = False,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    max_calls: int | None = None,
    per_seconds: float | None = None,
    on_limit: Literal["wait", "raise"] | None = None,
    shared: bool = False,
) -> Callable[..., Any]:
    """Trace a function as a tool, and refuse to run it after a kill.

    Args:
        name: What the model calls it.
        max_calls: A rate limit: the most calls that this process may start within `per_seconds`.
        per_seconds: By default, 60.
        on_limit: Whether a call over the limit waits for its turn (the default), or raises RateLimited.
        shared: Whether the limit is for all of the server's processes together, and not for each.
    """
    limit = checked_limit(max_calls, per_seconds, on_limit, shared)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        tool_name = name or getattr(function, "__name__", type(function).__name__)

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if lifecycle.is_disabled():
                return function(*args, **kwargs)
            call, guard = _start_tool(tool_name, limit, function, args, kwargs)
            with call.running():
                guard.wait_for_turn()
                return guard.returned(function(*args, **kwargs))

        @functools.wraps(function)
        async def guarded_async(*args: Any, **kwargs: Any) -> Any:
            if lifecycle.is_disabled():
                return await function(*args, **kwargs)
            await lifecycle.await_orders()
            call, guard = _start_tool(tool_name, limit, function, args, kwargs)
            with call.running(awaited=True):
                await guard.await_turn()
                return guard.returned(await function(*args, **kwargs))

        return guarded_async if inspect.iscoroutinefunction(function) else guarded

    return decorate(function) if function else decorate


def _start_tool(
    name: str, limit: Limit | None, function: Callable[..., Any], args: Any, kwargs: Any
) -> "tuple[ToolCall, ToolGuard]":
    from loopstop._internal.guards.tool_guard import ToolGuard
    from loopstop._internal.tool_call import ToolCall, ToolUse

    call = ToolCall(lambda: ToolUse(name, _named_arguments(function, args, kwargs), by_framework=False))
    return call, ToolGuard(call, name, limit)


def _named_arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any] | None:
    try:
        named = inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return None
    return {key: id(value) if key in ("self", "cls") else value for key, value in named.items()}


def _text(value: object) -> str:
    # Ids often come as a UUID or a number.
    return "" if value is None else str(value)
