"""A way to a port on loopback that can be made to refuse, hang or answer 503."""

import socket
import threading
from contextlib import suppress

_FULL = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Door:
    def __init__(self, port):
        self.fault, self.asked, self._target, self._sockets = None, [], ("127.0.0.1", port), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def fail(self, fault):
        self.fault = fault
        if fault == "refuses":
            self.close()

    def saw(self, path):
        return any(path.encode() in line for line in self.asked)

    def close(self):
        for one in (self._listener, *self._sockets):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                self._sockets += [near, far := socket.create_connection(self._target)]
                for way in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._pass, args=way, daemon=True).start()

    def _pass(self, source, sink, is_request):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if self.fault == "is full" and is_request:
                    source.sendall(_FULL)
                elif self.fault != "hangs":
                    self.asked += [data.partition(b"\r\n")[0]] * is_request
                    sink.sendall(data)
            if self.fault != "hangs":
                sink.shutdown(socket.SHUT_WR)
