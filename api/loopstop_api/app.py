"""The HTTP application."""

from collections.abc import Iterable
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from loopstop_api.access import Access
from loopstop_api.tokens import Tokens
from loopstop_api.turnstile import Turnstile
from loopstop_detection.text import printable
from loopstop_processor.errors import Unavailable


def create_app(routers: Iterable[APIRouter], tokens: Tokens) -> FastAPI:
    app = FastAPI(
        title="Loopstop",
        version=version("loopstop"),
        # Both pages load scripts from a CDN. /openapi.json remains.
        docs_url=None,
        redoc_url=None,
        # Where OTEL_EXPORTER_OTLP_ENDPOINT names this server, it would trace its own tracing without end.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(Turnstile)
    app.add_middleware(Access, tokens=tokens)
    for router in routers:
        app.include_router(router)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        if request.method in ("POST", "PUT") and "json" not in request.headers.get("content-type", ""):
            return JSONResponse({"detail": "send JSON, with Content-Type: application/json"}, 415)
        faults = (
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()
        )
        return JSONResponse({"detail": printable("; ".join(faults), 1000)}, 422)

    @app.exception_handler(Unavailable)
    async def unavailable(_: Request, error: Unavailable) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 503)

    return app
