"""Who may do what: the holders of tokens by their roles, or, with no tokens, programs on this machine."""

from urllib.parse import urlencode, urlsplit

from starlette.datastructures import Headers
from starlette.requests import cookie_parser
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from loopstop._internal.addresses import is_loopback
from loopstop_api.tokens import Holder, Role, Tokens

WRONG_TOKEN = "this server needs its token: set LOOPSTOP_TOKEN, or send 'Authorization: Bearer <token>'"
_UNKNOWN_TOKEN = "this server does not know that token: check LOOPSTOP_TOKEN"
ONLY_ALLOWS: dict[Role, str] = {
    "agent": "an agent's token can only send spans and hear orders",
    "viewer": "a viewer's token can only read",
}

UNGUARDED = ("/healthz", "/readyz")
SIGN_IN = "/sign-in"
COOKIE = "loopstop"

FOR_PROGRAMS = ("/api/", "/v1/", "/metrics", "/openapi.json")
_BEFORE_SIGNING_IN = (SIGN_IN, "/sign-out", "/static/")

# A route that is not named here is closed to agents.
_FOR_AGENTS = {
    *(("POST", f"/v1/{signal}") for signal in ("traces", "logs", "metrics")),
    ("GET", "/api/v1/check"),
    ("GET", "/api/v1/push"),
    ("POST", "/api/v1/presence"),
    ("POST", "/api/v1/acknowledgements"),
    ("POST", "/api/v1/quotas"),
}


def allows(role: Role, method: str, path: str) -> bool:
    if role == "agent":
        return (method, path) in _FOR_AGENTS
    return role == "operator" or method == "GET"


class Access:
    """Leaves the caller in `request.state.holder`."""

    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] not in UNGUARDED
        refusal = self._refusal(scope) if guarded else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if not self._tokens and not _is_local(headers):
            detail = (
                "with no token, this server answers only at a loopback address, and not to other sites' pages"
            )
            return JSONResponse({"detail": detail}, 403)
        if scope["path"].startswith(_BEFORE_SIGNING_IN):
            return None
        is_page = scope["method"] == "GET" and not scope["path"].startswith(FOR_PROGRAMS)
        holder = self._holder(headers, is_page) if self._tokens else Holder("operator")
        if holder is None and is_page and "authorization" not in headers:
            asked = f"{scope['path']}?{scope['query_string'].decode('latin-1')}".removesuffix("?")
            return RedirectResponse(f"{SIGN_IN}?{urlencode({'then': asked})}", 303)
        if holder is None:
            detail = _UNKNOWN_TOKEN if "authorization" in headers else WRONG_TOKEN
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        if not allows(holder.role, scope["method"], scope["path"]):
            return JSONResponse({"detail": ONLY_ALLOWS[holder.role]}, 403)
        scope.setdefault("state", {}).update(holder=holder, signed_in=bool(self._tokens))
        return None

    def _holder(self, headers: Headers, is_page: bool) -> Holder | None:
        # Another site can have a browser send the cookie, but not with a header of our own.
        if "authorization" not in headers and (is_page or "loopstop-dashboard" in headers):
            return self._tokens.holder_of_pass(cookie_parser(headers.get("cookie", "")).get(COOKIE, ""))
        return self._tokens.holder_of(headers.get("authorization", ""))


def _is_local(headers: Headers) -> bool:
    """Any web page can make a browser call loopback, directly or through a name that it points there."""
    host = headers.get("host", "")
    try:
        names_loopback = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
    # An image or a script is fetched with no Origin. A link that a person follows is let through.
    is_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if is_elsewhere and headers.get("sec-fetch-dest") != "document":
        return False
    return names_loopback and headers.get("origin", f"http://{host}") == f"http://{host}"
