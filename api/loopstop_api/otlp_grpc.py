"""OTLP over gRPC. Handlers take raw bytes, so that decoding stays off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from loopstop_api.access import ONLY_ALLOWS, WRONG_TOKEN, allows
from loopstop_api.otlp_answers import DECLINED, DeclinedSignal, traces_answer
from loopstop_api.tokens import Tokens
from loopstop_processor.errors import BadTrace, Unavailable
from loopstop_processor.otlp.batch import from_protobuf
from loopstop_processor.pipeline import MAX_BODY_BYTES, Pipeline

_TRACE_SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"


def create_server(pipeline: Pipeline, tokens: Tokens) -> grpc.aio.Server:
    async def traces(body: bytes, token: str) -> Message:
        return traces_answer(await asyncio.wrap_future(pipeline.submit(body, from_protobuf, token=token)))

    services = [_service(_TRACE_SERVICE, traces, tokens)] + [
        _service(signal.grpc_service, partial(_decline, signal), tokens) for signal in DECLINED
    ]
    # By default gRPC shares a port with whoever holds it, and spans would be split between two servers.
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_BODY_BYTES)]
    return grpc.aio.server(handlers=services, options=options)


async def _decline(signal: DeclinedSignal, body: bytes, _: str) -> Message:
    try:
        return await asyncio.to_thread(lambda: signal.answer(signal.request.FromString(body)))
    except DecodeError:
        raise BadTrace(f"it is not an OTLP {signal.name} request") from None


def _service(name: str, handle: Callable[[bytes, str], Awaitable[Message]], tokens: Tokens) -> Any:
    async def export(body: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        metadata: dict[str, Any] = dict(list(context.invocation_metadata() or ()))
        holder = tokens.holder_of(metadata.get("authorization", ""))
        if tokens and holder is None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)
        if holder and not allows(holder.role, "POST", "/v1/traces"):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, ONLY_ALLOWS[holder.role])
        try:
            return (await handle(body, holder.agent_name if holder else "")).SerializeToString()
        except BadTrace as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the body was refused: {error}")
        except Unavailable as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    return grpc.method_handlers_generic_handler(name, {"Export": grpc.unary_unary_rpc_method_handler(export)})
