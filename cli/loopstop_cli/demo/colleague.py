"""An agent that takes work over HTTP, and can ask one colleague in another process for help.

Arguments: its name, its listening socket's descriptor, the colleague's port, and a task if it is to begin.
"""

import socket
import sys
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import loopstop
from loopstop_cli.demo.agent import work


def _ask_colleague(message: str) -> str:
    connection = HTTPConnection("127.0.0.1", int(sys.argv[3]))
    connection.request("POST", "/", message.encode(), loopstop.context_headers())
    return connection.getresponse().read().decode()


def _work(task: str) -> str:
    return work(task, {"ask_colleague": _ask_colleague}, model=sys.argv[1])


class _Desk(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        task = self.rfile.read(int(self.headers["Content-Length"])).decode()
        try:
            with loopstop.session(parent=dict(self.headers.items())):
                status, answer = 200, _work(task)
        except loopstop.AgentKilled as killed:
            status, answer = 503, str(killed)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer.encode())

    def log_message(self, *_: object) -> None:
        pass


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Desk, bind_and_activate=False)
    server.socket.close()
    server.socket = socket.socket(fileno=int(sys.argv[2]))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    if len(sys.argv) > 4:
        with loopstop.session():
            print(_work(sys.argv[4]))
    else:
        # It has no task of its own, and takes requests until its input is closed.
        sys.stdin.read()


if __name__ == "__main__":
    main()
