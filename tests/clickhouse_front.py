"""The embedded engine behind as much of ClickHouse's HTTP interface as the driver uses.

Arguments: a data folder and a port. It prints a line when it listens. While the folder has a file named
`hold`, requests wait if they have that file's text in them.
"""

import base64
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock
from urllib.parse import parse_qsl, unquote_plus, urlencode, urlsplit

import chdb
import lz4.frame

from loopstop_processor.store import embedded

HTTP_MAX_FIELD_VALUE_SIZE = 128 << 10
CREDENTIALS = "loopstop:secret"


@contextmanager
def clickhouse(folder, port):
    """Runs it for as long as the block lasts."""
    command = [sys.executable, "-P", __file__, folder, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


class Front(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.body()
        if self.headers["Authorization"] != f"Basic {base64.b64encode(CREDENTIALS.encode()).decode()}":
            return self.answer(403, b"Code: 516. Authentication failed")
        options = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        parameters = {key.removeprefix("param_"): v for key, v in options.items() if key.startswith("param_")}
        while self.is_held(unquote_plus(self.path).encode() + body):
            self.server.hold.with_name("holding").touch()
            time.sleep(0.05)
        try:
            with self.server.lock:
                self.server.engine.query(f"USE `{options.get('database', 'default')}`")
                result = self.run(options.get("query", "").encode() + body, parameters)
        except RuntimeError as error:
            return self.answer(500, str(error).encode())
        return self.answer(200, result)

    def is_held(self, request):
        try:
            return self.server.hold.read_bytes() in request
        except FileNotFoundError:
            return False

    def run(self, text, parameters):
        if self.headers.get_content_type() == "multipart/form-data":
            fields = self.form(text)
            text = fields.pop("query")
            parameters = parameters | {key.removeprefix("param_"): v.decode() for key, v in fields.items()}
        if insert := re.match(rb"(INSERT INTO .*?) (FORMAT (?:Native|TabSeparated))\n?", text):
            self.server.upload.write_bytes(text[insert.end() :])
            text = insert.group(1) + f" FROM INFILE '{self.server.upload}' ".encode() + insert.group(2)
        wanted = re.search(rb"FORMAT (\w+)\s*$", text)
        output = wanted.group(1).decode() if wanted else "TabSeparated"
        return self.server.engine.query(text.decode(), output, params=parameters).bytes()

    def form(self, body):
        """The driver sends long parameters this way."""
        parts = body.split(b"--" + self.headers.get_boundary().encode())[1:-1]
        named = (re.fullmatch(rb'.*? name="(\w+)".*?\r\n\r\n(.*)\r\n', part, re.DOTALL) for part in parts)
        fields = {found[1].decode(): found[2] for found in named}
        if max(map(len, fields.values())) > HTTP_MAX_FIELD_VALUE_SIZE:
            raise RuntimeError("Poco::Exception. Code: 1000. HTML Form Exception: Field value too long")
        return fields

    def body(self):
        if "Content-Length" in self.headers:
            body = self.rfile.read(int(self.headers["Content-Length"]))
        else:
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:size]
            self.rfile.readline()
        if self.headers["Content-Encoding"] != "lz4":
            return body
        inflated = b""
        while body:
            frame, used = lz4.frame.decompress(body, return_bytes_read=True)
            inflated, body = inflated + frame, body[used:]
        return inflated

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Front)
    server.engine, server.lock, server.upload = (
        chdb.connect(f"{folder / 'engine'}?{urlencode(embedded.OPTIONS)}"),
        Lock(),
        folder / "upload",
    )
    server.hold = folder / "hold"
    print("listening", flush=True)
    server.serve_forever()
