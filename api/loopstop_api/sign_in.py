"""Signing in to the dashboard. The cookie is signed with the token, and does not hold it."""

from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from loopstop_api.access import COOKIE, SIGN_IN
from loopstop_api.html import page
from loopstop_api.tokens import PASS_SECONDS, Tokens

_LONGEST_FORM = 8192


def routes(tokens: Tokens) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get(SIGN_IN)
    async def form(then: str = "/") -> Response:
        return page("sign_in.html", then=_own(then), trouble="") if tokens else RedirectResponse("/", 303)

    @router.post(SIGN_IN)
    async def sign_in(request: Request) -> Response:
        body = b""
        async for piece in request.stream():
            if len(body := body + piece) > _LONGEST_FORM:
                break
        fields = {key: values[0] for key, values in parse_qs(body.decode(errors="replace")).items()}
        secret, then = fields.get("token", "").strip(), _own(fields.get("then", "/"))
        holder = tokens.holder_of(f"Bearer {secret}")
        if holder is None or holder.role == "agent":
            trouble = (
                "An agent's token cannot sign in." if holder else "This server does not know that token."
            )
            return page("sign_in.html", 401, then=then, trouble=trouble)
        response = RedirectResponse(then, 303)
        is_tls = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
        # Lax, so that a link in an alert opens signed in. `Access` keeps other sites from acting with it.
        response.set_cookie(
            COOKIE, tokens.pass_for(secret), PASS_SECONDS, secure=is_tls, httponly=True, samesite="lax"
        )
        return response

    @router.post("/sign-out")
    async def sign_out() -> Response:
        response = RedirectResponse(SIGN_IN, 303)
        response.delete_cookie(COOKIE)
        return response

    return router


def _own(path: str) -> str:
    """A browser reads `//host` and `/\\host` as another site."""
    return path if path.startswith("/") and path[1:2] not in ("/", "\\") and path.isprintable() else "/"
