"""An OpenAI-compatible server on loopback that answers from a script."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any, Self

from loopstop.testing._script import ModelRequest, Reply

_CHARACTERS_PER_TOKEN = 4


class ScriptedModel:
    """Serves Chat Completions, whole or streamed, inside a `with` block.

    The script is a function from a request to a reply, or a list of replies that each conversation walks
    through. The last reply of a list is given over and over, so `[call("search", q="x")]` is a loop.
    """

    __module__ = "loopstop.testing"

    def __init__(self, script: Callable[[ModelRequest], Reply] | Sequence[Reply]) -> None:
        if not callable(script) and not script:
            raise ValueError("a script needs at least one reply")
        self.requests: list[ModelRequest] = []
        self.input_tokens = 0
        self.output_tokens = 0
        self._script = script
        self._lock = threading.Lock()
        self._serials = count(1)

    def __enter__(self) -> Self:
        self._server = _Server(self._answer)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def url(self) -> str:
        """The `base_url` for an OpenAI client."""
        return f"http://127.0.0.1:{self._server.server_port}/v1"

    @property
    def environment(self) -> dict[str, str]:
        """Variables that point an unchanged OpenAI client here."""
        return {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "scripted", "no_proxy": "127.0.0.1"}

    def _answer(self, request: ModelRequest) -> tuple[int, dict[str, Any]]:
        self.requests.append(request)
        script = self._script
        reply = script(request) if callable(script) else script[min(request.step, len(script) - 1)]
        time.sleep(reply.seconds)
        if reply.status != 200:
            return reply.status, _error(reply.text or "a scripted failure")
        with self._lock:
            completion = _completion(request, reply, next(self._serials))
            self.input_tokens += completion["usage"]["prompt_tokens"]
            self.output_tokens += completion["usage"]["completion_tokens"]
        return 200, completion


def _error(message: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "scripted_model"}}


def _completion(request: ModelRequest, reply: Reply, serial: int) -> dict[str, Any]:
    message: dict[str, Any] = {
        "role": "assistant",
        "content": reply.text or None if reply.calls else reply.text,
    }
    if reply.calls:
        message["tool_calls"] = [
            {
                "id": f"call_{serial}_{index}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(dict(call.arguments))},
            }
            for index, call in enumerate(reply.calls)
        ]
    sent, said = (len(json.dumps(part)) // _CHARACTERS_PER_TOKEN for part in (request.messages, message))
    return {
        "id": f"chatcmpl-{serial}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [
            {"index": 0, "message": message, "finish_reason": "tool_calls" if reply.calls else "stop"}
        ],
        "usage": {"prompt_tokens": sent, "completion_tokens": said, "total_tokens": sent + said},
    }


def _chunks(completion: dict[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    (choice,) = completion["choices"]
    text = choice["message"]["content"] or ""
    deltas: list[dict[str, Any]] = [{"role": "assistant"}]
    deltas += [{"content": text[start : start + 16]} for start in range(0, len(text), 16)]
    deltas += [
        {"tool_calls": [{"index": i, **c}]} for i, c in enumerate(choice["message"].get("tool_calls", ()))
    ]
    frame = {**completion, "object": "chat.completion.chunk", "usage": None}
    for delta in deltas:
        yield {**frame, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {**frame, "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield {**frame, "choices": [], "usage": completion["usage"]}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, answer: Callable[[ModelRequest], tuple[int, dict[str, Any]]]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # An agent that is killed hangs up without a word.
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body: dict[str, Any] = {}
        if not self.path.partition("?")[0].endswith("/chat/completions"):
            status, answer = 404, _error("the scripted model serves Chat Completions only")
        else:
            try:
                body = json.loads(content)
                status, answer = self.server.answer(ModelRequest(body))
            except Exception as error:
                # Not 500, which clients retry.
                status, answer = 400, _error(f"the script could not answer: {error!r}")
        if status == 200 and body.get("stream"):
            with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
            events = [*map(json.dumps, _chunks(answer, with_usage)), "[DONE]"]
            self._send(status, "text/event-stream", "".join(f"data: {event}\n\n" for event in events))
        else:
            self._send(status, "application/json", json.dumps(answer))

    def log_message(self, *_: object) -> None:
        pass

    def _send(self, status: int, media_type: str, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())
