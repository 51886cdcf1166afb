"""Who may use the server: whoever has its token, or, with no token, programs on this machine."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from loopstop._internal.addresses import is_loopback

WRONG_TOKEN = "this server needs its token: set LOOPSTOP_TOKEN, or send 'Authorization: Bearer <token>'"


def token_fits(token: str, authorization: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode())


class Access:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] != "/healthz"
        refusal = self._refusal(Headers(scope=scope)) if guarded else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        if self._token:
            if token_fits(self._token, headers.get("authorization", "")):
                return None
            return JSONResponse({"detail": WRONG_TOKEN}, 401, {"WWW-Authenticate": "Bearer"})
        # Any web page can make a browser call loopback, directly or through a name that it points there.
        host = headers.get("host", "")
        if _names_loopback(host) and headers.get("origin", f"http://{host}") == f"http://{host}":
            return None
        detail = (
            "with no token, this server answers only at a loopback address, and not to other sites' pages"
        )
        return JSONResponse({"detail": detail}, 403)


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
