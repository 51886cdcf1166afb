"""OTLP over HTTP. Every answer, an error too, is in the encoding of its request."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import APIRouter, Request, Response
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2

from loopstop_api.otlp_answers import DECLINED, DeclinedSignal, traces_answer
from loopstop_api.uploads import Uploads
from loopstop_detection.text import printable
from loopstop_processor.errors import BadTrace, TooLarge, Unavailable
from loopstop_processor.otlp.batch import from_protobuf
from loopstop_processor.otlp.json_encoding import from_json
from loopstop_processor.pipeline import Pipeline

_JSON = "application/json"
PROTOBUF = "application/x-protobuf"

# Takes the body, whether it is JSON, whether it is compressed, and the name of its agent's token.
Handler = Callable[[bytes, bool, bool, str], Awaitable[Message]]


def routes(pipeline: Pipeline) -> APIRouter:
    async def traces(body: bytes, is_json: bool, compressed: bool, token: str) -> Message:
        decode = from_json if is_json else from_protobuf
        # The future gets no name: with a refusal's traceback it would make a cycle that holds the body.
        return traces_answer(await asyncio.wrap_future(pipeline.submit(body, decode, compressed, token)))

    router, uploads = APIRouter(tags=["OTLP"]), Uploads()
    router.post("/v1/traces", name="export_traces")(_endpoint(traces, uploads))
    for signal in DECLINED:
        decline = _endpoint(partial(_decline, signal), uploads)
        router.post(f"/v1/{signal.name}", name=f"decline_{signal.name}")(decline)
    return router


async def _decline(signal: DeclinedSignal, body: bytes, is_json: bool, compressed: bool, _: str) -> Message:
    return await signal.decline(body, is_json, compressed)


def _endpoint(handle: Handler, uploads: Uploads) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
        if media_type not in (_JSON, PROTOBUF, "application/protobuf"):
            wanted = f"{PROTOBUF} or {_JSON}"
            return _refusal(_JSON, 415, f"Content-Type must be {wanted}, not '{printable(media_type, 60)}'")
        if encoding not in ("identity", "gzip", "deflate"):
            cause = f"Content-Encoding must be gzip or deflate, not '{printable(encoding, 60)}'"
            return _refusal(media_type, 415, cause)
        try:
            body, token = await uploads.whole_body(request), request.state.holder.agent_name
            answer = await handle(body, media_type == _JSON, encoding != "identity", token)
        except BadTrace as error:
            status = 413 if isinstance(error, TooLarge) else 400
            return _refusal(media_type, status, f"the body was refused: {error}")
        except Unavailable as error:
            # Not 429, which some versions of Python's exporter do not retry.
            return _refusal(media_type, 503, str(error))
        return _encode(media_type, answer)

    return endpoint


def _refusal(media_type: str, status: int, message: str) -> Response:
    code = code_pb2.UNAVAILABLE if status == 503 else code_pb2.INVALID_ARGUMENT
    return _encode(media_type, status_pb2.Status(code=code, message=message), status)


def _encode(media_type: str, message: Message, status: int = 200) -> Response:
    content = json_format.MessageToJson(message, indent=None) if media_type == _JSON else None
    return Response(content or message.SerializeToString(), status, media_type=media_type)
