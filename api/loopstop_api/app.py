"""The HTTP application."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loopstop_api import openapi, pages, sign_in
from loopstop_api.access import Access
from loopstop_api.crowd import EXPORTS
from loopstop_api.tokens import Tokens
from loopstop_api.turnstile import Turnstile
from loopstop_detection.text import printable
from loopstop_processor.errors import Unavailable
from loopstop_processor.order_book import OrderBook

# These bodies are parsed on the event loop, which orders need. OTLP and imports have a limit of their own.
_MOST_API_BYTES = 8 << 20


def create_app(routers: Sequence[APIRouter], tokens: Tokens, orders: OrderBook) -> FastAPI:
    app = FastAPI(
        title="Loopstop",
        description=openapi.DESCRIPTION,
        version=version("loopstop"),
        generate_unique_id_function=lambda route: route.name,
        # Both pages load scripts from a CDN. /openapi.json remains.
        docs_url=None,
        redoc_url=None,
        # Where OTEL_EXPORTER_OTLP_ENDPOINT names this server, it would trace its own tracing without end.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(_short_way_for_exports, routers)
    app.add_middleware(Turnstile)
    app.add_middleware(_limiting_bodies)
    app.add_middleware(Access, tokens=tokens)
    for router in (*routers, sign_in.routes(tokens)):
        app.include_router(router)
    app.mount("/static", pages.static_files())

    @app.get("/healthz", tags=["monitoring"])
    async def healthz() -> dict[str, str]:
        """The process is up."""
        return {"status": "ok"}

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        is_of_body = any(fault["loc"][:1] == ("body",) for fault in error.errors())
        if is_of_body and "json" not in request.headers.get("content-type", ""):
            return JSONResponse({"detail": "send JSON, with Content-Type: application/json"}, 415)
        faults = (
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()
        )
        detail = printable("; ".join(faults), 1000)
        return pages.wrong_address(orders, request, 422, detail) or JSONResponse({"detail": detail}, 422)

    @app.exception_handler(404)
    async def unknown(request: Request, error: HTTPException) -> Response:
        shown = pages.wrong_address(orders, request, 404, request.url.path)
        return shown or await http_exception_handler(request, error)

    @app.exception_handler(Unavailable)
    async def unavailable(_: Request, error: Unavailable) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 503)

    from_routes = app.openapi
    app.openapi = lambda: openapi.completed(from_routes())  # type: ignore[method-assign]
    return app


def _short_way_for_exports(app: ASGIApp, routers: Sequence[APIRouter]) -> ASGIApp:
    """These take the bare request. Routing them would add to the cost of each small export."""
    routes = (route for router in routers for route in router.routes if isinstance(route, APIRoute))
    endpoints = {route.path: route.endpoint for route in routes if route.path.startswith(EXPORTS)}

    async def shortened(scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = endpoints.get(scope["path"]) if scope.get("method") == "POST" else None
        respond = await endpoint(Request(scope, receive)) if endpoint else app
        await respond(scope, receive, send)

    return shortened


def _limiting_bodies(app: ASGIApp) -> ASGIApp:
    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > _MOST_API_BYTES:
                raise HTTPException(413, f"the body is larger than the limit of {_MOST_API_BYTES >> 20} MiB")
            return message

        is_limited = scope["path"].startswith("/api/") and scope["path"] != "/api/v1/imports"
        await app(scope, counted if is_limited else receive, send)

    return limited
