"""OTLP over gRPC. Handlers take raw bytes, so that decoding stays off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from loopstop_api.access import ONLY_ALLOWS, WRONG_TOKEN, allows
from loopstop_api.otlp_answers import DECLINED, DeclinedSignal, traces_answer
from loopstop_api.tokens import Tokens
from loopstop_api.uploads import UPLOAD_SECONDS
from loopstop_processor.errors import BadTrace, TooLarge, Unavailable
from loopstop_processor.otlp.batch import from_protobuf
from loopstop_processor.pipeline import MAX_BODY_BYTES, Pipeline

_TRACE_SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"
MAX_ARRIVING_CALLS = 4
_TURN_SECONDS = 20
_OPTIONS = [
    # By default gRPC shares a port with whoever holds it, and spans would be split between two servers.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    # Or it lets each call send megabytes ahead, before its turn has come.
    ("grpc.http2.bdp_probe", 0),
]

Context = grpc.aio.ServicerContext[bytes, bytes]
# Takes the message, and the name of its agent's token.
Handler = Callable[[bytes, str], Awaitable[Message]]


def create_server(pipeline: Pipeline, tokens: Tokens) -> grpc.aio.Server:
    async def traces(body: bytes, token: str) -> Message:
        return traces_answer(await asyncio.wrap_future(pipeline.submit(body, from_protobuf, token=token)))

    arriving = asyncio.Semaphore(MAX_ARRIVING_CALLS)
    services = [_service(_TRACE_SERVICE, traces, tokens, arriving)] + [
        _service(signal.grpc_service, partial(_decline, signal), tokens, arriving) for signal in DECLINED
    ]
    return grpc.aio.server(handlers=services, options=_OPTIONS)


async def _decline(signal: DeclinedSignal, body: bytes, _: str) -> Message:
    return await signal.decline(body)


async def _message(context: Context, arriving: asyncio.Semaphore) -> bytes:
    """Its size is not known until it is here, so it is calls that are counted."""
    try:
        async with asyncio.timeout(UPLOAD_SECONDS), arriving, asyncio.timeout(_TURN_SECONDS):
            body = await context.read()
    except TimeoutError:
        raise Unavailable("the message took too long to arrive") from None
    if not isinstance(body, bytes):
        raise BadTrace("the call ended with no whole message")
    return body


async def _refuse(context: Context, code: grpc.StatusCode, cause: str) -> bytes:
    # The sender may have hung up, or gRPC have refused the call itself. It would log a traceback for each.
    with suppress(grpc.aio.InternalError):
        await context.abort(code, cause)
    raise asyncio.CancelledError


def _service(name: str, handle: Handler, tokens: Tokens, arriving: asyncio.Semaphore) -> Any:
    async def export(_: object, context: Context) -> bytes:
        metadata: dict[str, Any] = dict(list(context.invocation_metadata() or ()))
        holder = tokens.holder_of(metadata.get("authorization", ""))
        if tokens and holder is None:
            return await _refuse(context, grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)
        if holder and not allows(holder.role, "POST", "/v1/traces"):
            return await _refuse(context, grpc.StatusCode.PERMISSION_DENIED, ONLY_ALLOWS[holder.role])
        try:
            token = holder.agent_name if holder else ""
            return (await handle(await _message(context, arriving), token)).SerializeToString()
        except BadTrace as error:
            # A sender does not retry the first unless it is told when to.
            is_large = isinstance(error, TooLarge)
            code = grpc.StatusCode.RESOURCE_EXHAUSTED if is_large else grpc.StatusCode.INVALID_ARGUMENT
            cause = f"the body was refused: {error}"
        except Unavailable as error:
            code, cause = grpc.StatusCode.UNAVAILABLE, str(error)
        # Not within a handler: the call would keep that error, and its traceback the body, in a cycle.
        return await _refuse(context, code, cause)

    # On the wire a stream of one is the same. gRPC would read a unary call whole before asking anybody.
    handler: Any = grpc.stream_unary_rpc_method_handler(export)
    return grpc.method_handlers_generic_handler(name, {"Export": handler})
