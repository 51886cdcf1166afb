import socket

import pytest
from fastapi import FastAPI, Request

from loopstop_api.uploads import Uploads
from loopstop_processor.errors import Unavailable
from tests.processes import serving


@pytest.fixture
def url():
    app, uploads = FastAPI(), Uploads(seconds=0.2)

    @app.post("/")
    async def take(request: Request):
        try:
            return len(await uploads.whole_body(request))
        except Unavailable as refusal:
            return str(refusal)

    with serving(app) as address:
        yield address


def test_a_body_that_stalls_is_given_up_on(url):
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=60) as connection:
        connection.sendall(
            b"POST / HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: 9\r\n\r\nhalf"
        )
        assert connection.makefile("rb").read().endswith(b'"the body took more than 0.2 s to arrive"')
