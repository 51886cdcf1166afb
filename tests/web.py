"""A loopback server that notes what it is sent, and can stand in as the proxy for any host."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import loopstop


@contextmanager
def running(server):
    with server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def answering(respond):
    """Serves from one thread, and gives the URL. `respond` makes a text of the request's handler."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body, onward = respond(self).encode(), parse_qs(urlsplit(self.path).query).get("onward")
            self.send_response(302 if onward else 200)
            for url in onward or ():
                self.send_header("Location", url)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return running(HTTPServer(("127.0.0.1", 0), Handler))


@contextmanager
def listening():
    """Gives the URL, and a list that gets each request's headers."""
    heard = []
    with answering(lambda request: heard.append(request.headers) or "") as url:
        yield url, heard


class ClientContract:
    """A subclass gives `get(url, headers, proxy)`, which follows redirects."""

    THEIRS = f"00-{'a' * 32}-{'b' * 16}-01"

    def test_a_request_to_a_peer_carries_the_session_and_one_outside_any_does_not(self):
        with listening() as (url, heard):
            with loopstop.session("ours", user="ada"):
                self.get(url, {}, None)
            self.get(url, {}, None)
        with loopstop.session(parent=dict(heard[0])) as joined:
            assert (joined.id, len(heard[0]["traceparent"])) == ("ours", 55)
        assert "loopstop.user.id=ada" in heard[0]["baggage"]
        assert (heard[1]["baggage"], heard[1]["traceparent"]) == (None, None)

    def test_the_hosts_own_headers_are_merged_and_not_replaced(self):
        given = {"Baggage": "user.id=a%20b;ttl=3", "Traceparent": self.THEIRS}
        with listening() as (url, heard), loopstop.session("ours"):
            self.get(url, given, None)
        (baggage,) = heard[0].get_all("baggage")
        assert baggage.startswith("user.id=a%20b;ttl=3,loopstop.session.id=ours,")
        assert (heard[0].get_all("traceparent"), len(given)) == ([self.THEIRS], 2)

    def test_a_public_host_gets_nothing_of_ours_even_through_a_redirect_and_a_private_proxy(self):
        with listening() as (proxy, heard), loopstop.session("ours"):
            self.get("http://reviewer.internal/?onward=http://www.example.com/", {"baggage": "a=b"}, proxy)
        assert heard[0]["baggage"].startswith("a=b,loopstop.session.id=ours,")
        assert [heard[1][name] for name in ("host", "baggage", "traceparent")] == [
            "www.example.com",
            "a=b",
            None,
        ]
