"""Tracing and gating the `openai` and `anthropic` clients, which come from one generator and work alike.

The hooks sit where every method of theirs ends up: at the request and the response. So `create`, `parse`,
`stream` and raw responses are all covered, also on clients that exist already, and the host gets the
client's own objects back.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

from wrapt import wrap_function_wrapper

from loopstop._internal import lifecycle, streams
from loopstop._internal.errors import shielded
from loopstop._internal.formats import Body, Format, parsed
from loopstop._internal.gate import OnLoop
from loopstop._internal.guards.rewriting import rewritten
from loopstop._internal.holds import Held
from loopstop._internal.model_call import ModelCall

# By the end of their paths. Those with no format cost money too, and are gated but not traced.
Endpoints = Mapping[str, Format | None]


@dataclass
class _Exchange:
    """One call of the host's, with all the attempts that the client makes at it."""

    options: Any
    provider: str
    format: Format | None
    awaited: bool
    model: str
    call: ModelCall | None = None
    admitted: bool = False
    responded: bool = False
    waits: ExitStack = field(default_factory=ExitStack)


_exchange: ContextVar[_Exchange | None] = ContextVar("loopstop_exchange", default=None)
_newest: ContextVar[object] = ContextVar("loopstop_newest_message", default=None)


def guard(library: str, endpoints: Endpoints) -> None:
    module = import_module(f"{library}._base_client")
    for base, send in ((module.SyncAPIClient, _send), (module.AsyncAPIClient, _send_async)):
        # OpenInference copies `request` down to a subclass, where a later patch on the base is not seen.
        for owner in (base, *(one for one in base.__subclasses__() if "request" in vars(one))):
            wrap_function_wrapper(owner, "request", partial(send, library, endpoints))
        wrap_function_wrapper(base, "_process_response", _receive)
    wrap_function_wrapper(module.BaseClient, "_build_request", _attempt)


def watch_messages(module: str, resource: str, argument: str) -> None:
    """A client copies the messages on their way down, and only the caller's own show what is a retry."""

    def send(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        with _sending(kwargs.get(argument)):
            return wrapped(*args, **kwargs)

    async def send_async(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        with _sending(kwargs.get(argument)):
            return await wrapped(*args, **kwargs)

    for owner, wrapper in ((resource, send), (f"Async{resource}", send_async)):
        for method in ("create", "parse"):
            if hasattr(getattr(import_module(module), owner), method):
                wrap_function_wrapper(module, f"{owner}.{method}", wrapper)


@contextmanager
def _sending(messages: object) -> Iterator[None]:
    _newest.set(messages[-1] if isinstance(messages, list | tuple | deque) and messages else None)
    try:
        yield
    finally:
        _newest.set(None)


def _send(library: str, endpoints: Endpoints, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if (exchange := _recognise(library, endpoints, args, kwargs, awaited=False)) is None:
        return wrapped(*args, **kwargs)
    with _under_way(exchange):
        response = wrapped(*args, **kwargs)
    _hand_over(exchange)
    return response


async def _send_async(
    library: str, endpoints: Endpoints, wrapped: Any, _: Any, args: Any, kwargs: Any
) -> Any:
    if (exchange := _recognise(library, endpoints, args, kwargs, awaited=True)) is None:
        return await wrapped(*args, **kwargs)
    await lifecycle.await_orders()
    with _under_way(exchange):
        while True:
            try:
                response = await wrapped(*args, **kwargs)
                break
            except Held:
                await _await_leave(exchange)
    if exchange.call and exchange.call.is_over:
        await _await_leave(exchange)
    _hand_over(exchange)
    return response


async def _await_leave(exchange: _Exchange) -> None:
    with shielded("waiting for an approval"):
        runtime = exchange.call.runtime if exchange.call else lifecycle.runtime()
        await runtime.gate.await_leave(exchange.call.conversation if exchange.call else runtime.working_for())


def _recognise(library: str, endpoints: Endpoints, args: Any, kwargs: Any, awaited: bool) -> _Exchange | None:
    with shielded("reading a request"):
        options, outer = kwargs.get("options") or args[1], _exchange.get()
        if (
            options.method.lower() != "post"
            or (outer and outer.options is options)
            or lifecycle.is_disabled()
        ):
            return None
        path = str(options.url).partition("?")[0]
        for ending, wire in endpoints.items():
            if path.endswith(ending):
                # Bedrock and Vertex move the model out of the body before it is sent.
                model = options.json_data.get("model") if isinstance(options.json_data, dict) else None
                return _Exchange(options, library, wire, awaited, model if isinstance(model, str) else "")
    return None


@contextmanager
def _under_way(exchange: _Exchange) -> Iterator[None]:
    outer = _exchange.get()
    _exchange.set(exchange)
    try:
        with exchange.waits:
            yield
    except BaseException as error:
        if exchange.call:
            exchange.call.failed(error)
        raise
    finally:
        _exchange.set(outer)


def _hand_over(exchange: _Exchange) -> None:
    if exchange.call and exchange.call.is_over:
        # A reply that comes after a kill is withheld, so that its tools do not run.
        exchange.call.admit()


def _attempt(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """The client builds a request for every attempt, so its own retries stop here too."""
    request = wrapped(*args, **kwargs)
    if exchange := _exchange.get():
        with shielded("reading a request"):
            # Middleware may follow a reply with a request of its own.
            if exchange.call is None or exchange.responded:
                _open(exchange, request)
            _admit(exchange)
        with shielded("rewriting a request"):
            if (
                exchange.call
                and exchange.format
                and (body := rewritten(exchange.call, exchange.format, request.content))
            ):
                return _rebuilt(wrapped, args, kwargs, body)
    return request


def _rebuilt(build: Any, args: Any, kwargs: dict[str, Any], body: Body) -> Any:
    """The client makes the request anew from a copy of its options, and signs it afterwards if it has to."""
    others = dict(kwargs)
    options = others.pop("options", None) or args[0]
    changes = {"json_data": body, "extra_json": None, "content": None}
    return build(options.model_copy(update=changes), **others)


def _open(exchange: _Exchange, http_request: Any) -> None:
    if exchange.format is None:
        return
    request = exchange.format.read_request(parsed(http_request.content))
    request.model, request.provider = request.model or exchange.model, exchange.provider
    request.host, request.newest = http_request.url.host, _newest.get()
    exchange.call, exchange.responded = ModelCall(lifecycle.runtime(), request), False
    exchange.admitted = False


def _admit(exchange: _Exchange) -> None:
    on_loop: OnLoop = "defer" if exchange.awaited else "refuse"
    if exchange.call is None:
        runtime = lifecycle.runtime()
        runtime.gate.admit(runtime.working_for(), on_loop)
    elif exchange.admitted:
        exchange.call.check()
    else:
        exchange.call.admit(on_loop)
        exchange.admitted = True
        if exchange.awaited:
            exchange.waits.enter_context(exchange.call.cut_off())


def _receive(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    exchange = _exchange.get()
    if exchange and exchange.call and exchange.format:
        with shielded("reading a reply"):
            response = kwargs["response"]
            exchange.responded = response.is_success
            if exchange.responded and response.is_closed:
                exchange.call.answered(streams.read_whole(exchange.format, response))
            elif exchange.responded:
                streams.follow(exchange.call, exchange.format, response)
    return wrapped(*args, **kwargs)
