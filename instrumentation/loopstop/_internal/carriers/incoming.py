"""Whose work an HTTP request is, and whether to believe what it says about that."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from loopstop._internal import lifecycle
from loopstop._internal.belonging import Belonging
from loopstop._internal.carriers import baggage, lenders
from loopstop._internal.errors import kill_within, shielded, warn_once

if TYPE_CHECKING:
    from loopstop._internal.work import Scope

# A proxy or a browser is near, and speaks for someone who may not be.
_SECOND_HAND = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via", "origin")

# Gives the caller's address, and the headers with their names in lower case.
Describe = Callable[[], tuple[str, Mapping[str, str]]]


class Request:
    """`is_fresh` says that nothing around the handler can be meant for this request."""

    def __init__(self, describe: Describe, is_fresh: bool = False) -> None:
        self.joined: Scope | None = None
        here = Belonging.here()
        # A server that was started in some session serves everybody. The host's own middleware is obeyed.
        is_meant = not is_fresh and not here.is_borrowed() and here.scope and here.scope.is_at_work()
        kept = here.scope if is_meant else None
        with shielded("reading a request's session"):
            self.joined = _accepted(*describe())
        self._belonging = Belonging(self.joined or kept, in_request=True)

    @contextmanager
    def inside(self) -> Iterator[None]:
        """What leaves this block is at worst an ordinary exception, which a web server survives."""
        with self._belonging.entered():
            try:
                yield
            except BaseException as error:
                if not isinstance(error, Exception) and (killed := kill_within(error)):
                    raise killed from None
                raise
            finally:
                self._belonging = Belonging.here()

    def end(self) -> None:
        if self.joined and self.joined.block:
            self.joined.block.open = False
            lenders.sweep()

    @contextmanager
    def whole(self) -> Iterator[None]:
        try:
            with self.inside():
                yield
        finally:
            self.end()


def _accepted(caller: str, received: Mapping[str, str]) -> "Scope | None":
    if not (members := baggage.read(received.get("baggage", ""))):
        return None
    from loopstop._internal.carriers import headers
    from loopstop._internal.work import Block

    runtime = lifecycle.runtime()
    if token := runtime.settings.token:
        doubt = "" if headers.is_signed(members, token) else "it was not signed with this LOOPSTOP_TOKEN"
    elif caller not in runtime.settings.peers or any(name in received for name in _SECOND_HAND):
        doubt = "it did not come straight from a peer. Give both sides one LOOPSTOP_TOKEN to allow that"
    else:
        doubt = ""
    if doubt:
        warn_once("stranger", f"Loopstop did not join the session that a request named, since {doubt}.")
        return None
    sender = headers.read(runtime, received)
    assert sender
    scope = headers.taken_up(runtime, sender)
    scope.block = Block()
    return scope
