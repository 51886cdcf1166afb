"""What an HTTP request on its way out is to carry."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from loopstop._internal import lifecycle
from loopstop._internal.belonging import Belonging, may_pass_on
from loopstop._internal.carriers import baggage
from loopstop._internal.errors import shielded

_MODEL_PATHS = ("/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/messages", "/v1/responses")
# The openai and anthropic clients send this to every endpoint, wherever it is.
_MODEL_CLIENT = "x-stainless-lang"


def is_wanted() -> bool:
    """A quick test, which spares a process with no agent all the rest."""
    return any(Belonging.here()) and not lifecycle.is_disabled()


def changes(host: str, port: int | None, target: str, headers: Mapping[str, str]) -> dict[str, str]:
    """The headers to set, or to drop where the value is empty. All names are in lower case."""
    with shielded("adding a session to a request"):
        theirs = headers.get("baggage", "")
        passed_on = baggage.SESSION in theirs and _came_with_a_request()
        if baggage.SESSION in theirs and not passed_on:
            return {}  # The host put it there, from `context_headers()`.
        is_model = _MODEL_CLIENT in headers or target.partition("?")[0].endswith(_MODEL_PATHS)
        ours = {} if is_model else _for_peer(host, port)
        if not ours and not passed_on:
            return {}
        changed = {"baggage": baggage.merge(theirs, ours.pop("baggage", ""))}
        return changed if "traceparent" in headers or "tracestate" in headers else changed | ours
    return {}


def _for_peer(host: str, port: int | None) -> dict[str, str]:
    here = Belonging.here()
    if not (here.scope or here.latest) or here.traced is not None:
        return {}
    from opentelemetry import context

    # Exporters, ours among them, keep out of traces by this key.
    if context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY):
        return {}
    from loopstop._internal.carriers import headers

    runtime = lifecycle.runtime()
    is_server = any(
        host == server.hostname and (port == server.port or (not server.port and port in (80, 443)))
        for server in map(urlsplit, runtime.settings.urls)
    )
    if is_server or host not in runtime.settings.peers or not may_pass_on():
        return {}
    return headers.unasked(runtime)


def _came_with_a_request() -> bool:
    """The host's own instrumentation sends all the baggage that it received on to everyone."""
    from opentelemetry.baggage import get_baggage

    return get_baggage(baggage.SESSION) is not None
