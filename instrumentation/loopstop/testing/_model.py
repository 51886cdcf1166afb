"""A server on loopback that speaks OpenAI's and Anthropic's APIs, and answers from a script."""

import json
import selectors
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any, Self

from loopstop.testing._apis import (
    Api,
    Completion,
    Record,
    anthropic_messages,
    assistant,
    chat_completions,
    responses,
)
from loopstop.testing._script import ModelRequest, Reply

_CHARACTERS_PER_TOKEN = 4
_APIS: dict[str, Api] = {
    "/chat/completions": chat_completions,
    "/responses": responses,
    "/messages": anthropic_messages,
}


class ScriptedModel:
    """Serves Chat Completions, Responses and Anthropic's Messages, whole or streamed, inside a `with` block.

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
        # How many times a client hung up while a slow reply kept it waiting.
        self.hang_ups = 0
        self._script = script
        self._lock = threading.Lock()
        self._serials = count(1)
        self._histories: dict[str, list[Record]] = {}

    def __enter__(self) -> Self:
        self._server = _Server(self)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def url(self) -> str:
        """The `base_url` for an OpenAI client."""
        return f"{self.anthropic_url}/v1"

    @property
    def anthropic_url(self) -> str:
        """The `base_url` for an Anthropic client."""
        return f"http://127.0.0.1:{self._server.server_port}"

    @property
    def environment(self) -> dict[str, str]:
        """Variables that point an unchanged OpenAI or Anthropic client here."""
        return {
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": "scripted",
            "ANTHROPIC_BASE_URL": self.anthropic_url,
            "ANTHROPIC_API_KEY": "scripted",
            "no_proxy": "127.0.0.1",
        }

    def _complete(self, api: Api, body: Record) -> Completion:
        follows = body.get("previous_response_id") or body.get("thread", {}).get("previous_message_id")
        earlier = self._histories[follows] if follows else []
        request = ModelRequest(body, earlier + api.messages(body))
        self.requests.append(request)
        script = self._script
        reply = script(request) if callable(script) else script[min(request.step, len(script) - 1)]
        asked = [("", call.name, json.dumps(dict(call.arguments))) for call in reply.calls]
        sent, said = (len(json.dumps(part)) for part in (request.messages, assistant(reply.text, asked)))
        with self._lock:
            completion = Completion(
                next(self._serials),
                request.model,
                reply,
                sent // _CHARACTERS_PER_TOKEN,
                said // _CHARACTERS_PER_TOKEN,
            )
            if reply.status == 200:
                self.input_tokens += completion.input_tokens
                self.output_tokens += completion.output_tokens
        if api is responses or "thread" in body:
            spoken = [message for message in request.messages if message["role"] != "system"]
            self._histories[api.whole(completion)["id"]] = [
                *spoken,
                assistant(reply.text, completion.calls()),
            ]
        return completion


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, model: ScriptedModel) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model = model


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # An agent that is killed hangs up without a word.
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        content, path = (
            self.rfile.read(int(self.headers.get("Content-Length", 0))),
            self.path.partition("?")[0],
        )
        api = next((api for ending, api in _APIS.items() if path.endswith(ending)), None)
        if api is None:
            return self._fail(404, f"the scripted model serves only {', '.join(_APIS)}")
        try:
            body = json.loads(content)
            completion = self.server.model._complete(api, body)
        except Exception as error:
            # Not 500, which clients retry.
            return self._fail(400, f"the script could not answer: {error!r}")
        reply = completion.reply
        if reply.status == 200 and body.get("stream"):
            return self._stream(api.events(completion, body), reply.seconds)
        self._wait(reply.seconds)
        if reply.status != 200:
            return self._fail(reply.status, reply.text or "a scripted failure")
        return self._send(200, api.whole(completion))

    def log_message(self, *_: object) -> None:
        pass

    def _stream(self, events: Iterable[Record | str], seconds: float) -> None:
        first, *rest = map(_framed, events)
        self._begin(200, "text/event-stream", len(first) + sum(map(len, rest)))
        self.wfile.write(first)
        self._wait(seconds)
        self.wfile.write(b"".join(rest))

    def _wait(self, seconds: float) -> None:
        if not seconds:
            return
        with selectors.DefaultSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            # A client that waits for an answer sends nothing, unless it is the end of its connection.
            if selector.select(seconds):
                with self.server.model._lock:
                    self.server.model.hang_ups += 1
                raise ConnectionAbortedError

    def _fail(self, status: int, message: str) -> None:
        self._send(status, {"type": "error", "error": {"message": message, "type": "scripted_model"}})

    def _send(self, status: int, answer: dict[str, Any]) -> None:
        content = json.dumps(answer).encode()
        self._begin(status, "application/json", len(content))
        self.wfile.write(content)

    def _begin(self, status: int, media_type: str, length: int) -> None:
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(length))
        self.end_headers()


def _framed(event: Record | str) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    named = f"event: {event['type']}\n" if "type" in event else ""
    return f"{named}data: {json.dumps(event)}\n\n".encode()
