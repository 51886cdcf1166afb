"""Bedrock's ConverseStream on loopback, for the real boto3 client."""

import json
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"inputTokens": 10, "cacheReadInputTokens": 90, "outputTokens": 5, "totalTokens": 105}


def events_of(reply, serial):
    yield {"messageStart": {"role": "assistant"}}
    for index, call in enumerate(reply.calls):
        arguments = json.dumps(call.arguments)
        use = {"toolUseId": f"use-{serial}-{index}", "name": call.name}
        yield {"contentBlockStart": {"start": {"toolUse": use}}}
        for piece in (arguments[:5], arguments[5:]):
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": piece}}}}
        yield {"contentBlockStop": {}}
    if reply.text:
        yield {"contentBlockDelta": {"delta": {"text": reply.text}}}
        yield {"contentBlockStop": {}}
    yield {"messageStop": {"stopReason": "tool_use" if reply.calls else "end_turn"}}
    yield {"metadata": {"usage": USAGE, "metrics": {"latencyMs": 1}}}


def _frame(event):
    ((kind, fields),) = event.items()
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name, 7, len(value)) + value
        for name, value in ((b":event-type", kind.encode()), (b":message-type", b"event"))
    )
    payload = json.dumps(fields).encode()
    frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


@contextmanager
def serving_bedrock(events):
    """`events` is given each request's body. The block is given the address."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not self.path.endswith("/converse-stream"):
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            with suppress(ConnectionError):
                for frame in map(_frame, events(body)):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(frame), frame))
                self.wfile.write(b"0\r\n\r\n")
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
