"""The `openai` client. Chat Completions are traced and gated; other model endpoints obey orders only."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from opentelemetry import context
from wrapt import wrap_function_wrapper

from loopstop._internal import lifecycle, tracing
from loopstop._internal.errors import AgentKilled, shielded, warn_once
from loopstop._internal.model_call import ModelCall, in_flight
from loopstop_detection.dialects.attributes import media
from loopstop_detection.messages import Message, ToolCall, ToolResult

# What wrapt calls: the wrapped function, its instance, and the call's arguments.
Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_CHAT = "openai.resources.chat.completions"
_MODEL_PATHS = ("/completions", "/responses", "/embeddings")
_NOTHING = object()


def install() -> None:
    completions = import_module(_CHAT).Completions
    for method in ("create", "parse"):
        if hasattr(completions, method):
            wrap_function_wrapper(_CHAT, f"Completions.{method}", _guard)
            wrap_function_wrapper(_CHAT, f"AsyncCompletions.{method}", _guard_async)
    wrap_function_wrapper("openai._base_client", "BaseClient._build_request", _guard_attempt)


@cache
def _instrumentor() -> tuple[Wrapper, Wrapper]:
    """The sync and async wrappers of OpenTelemetry's instrumentor, writing to our provider.

    Its `instrument()` works once in a process, and that once belongs to the host. It is loaded at the first
    request, since the host's own import of it may be what brought in `openai`.
    """
    try:
        from opentelemetry.instrumentation.genai.openai import patch
        from opentelemetry.metrics import NoOpMeterProvider
        from opentelemetry.util.genai.handler import TelemetryHandler

        factories: Any = (patch.chat_completions_create_v_new, patch.async_chat_completions_create_v_new)
    except (ImportError, AttributeError):
        warn_once(
            "openai",
            "Loopstop still stops loops here, but records no model calls or tokens: install its `openai` "
            f"extra for {sys.executable}.",
        )
        return _untraced, _untraced
    # The private name warns from version 1.46 on, which is when the public one came.
    logs = import_module("opentelemetry.logs" if find_spec("opentelemetry.logs") else "opentelemetry._logs")
    with tracing.environment("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY"):
        handler = TelemetryHandler(
            tracing.provider(),
            NoOpMeterProvider(),
            logs.NoOpLoggerProvider(),
            instrumentation_scope_name="opentelemetry.instrumentation.genai.openai",
        )
    return factories[0](handler), factories[1](handler)


def _untraced(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return wrapped(*args, **kwargs)


class _Sending:
    """The host's own call, made in the host's own context. It remembers how far it got."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped
        self._host_context = context.get_current()
        self.started = False
        self.response: Any = _NOTHING

    def send(self, *args: Any, **kwargs: Any) -> Any:
        self.started = True
        with tracing.attached(self._host_context):
            self.response = self._wrapped(*args, **kwargs)
        return self.response

    async def send_async(self, *args: Any, **kwargs: Any) -> Any:
        self.started = True
        with tracing.attached(self._host_context):
            self.response = await self._wrapped(*args, **kwargs)
        return self.response

    def forgive(self, error: Exception) -> None:
        """Raise the error if the client raised it. The instrumentor's own must not reach the host."""
        if isinstance(error, AgentKilled) or (self.started and self.response is _NOTHING):
            raise error
        warn_once("instrumentor", "Loopstop could not trace a model call. The agent goes on.", True)


def _guard(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (call := _open(kwargs)) is None:
        return wrapped(*args, **kwargs)
    sending = _Sending(wrapped)
    with call.sending(streamed=bool(kwargs.get("stream"))), tracing.attached(call.context):
        try:
            return _instrumentor()[0](sending.send, instance, args, kwargs)
        except Exception as error:
            sending.forgive(error)
        return sending.response if sending.started else sending.send(*args, **kwargs)


async def _guard_async(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with shielded("waiting for orders"):
        await lifecycle.runtime().gate.await_orders_async()
    if (call := _open(kwargs)) is None:
        return await wrapped(*args, **kwargs)
    sending = _Sending(wrapped)
    with call.sending(streamed=bool(kwargs.get("stream"))), tracing.attached(call.context):
        try:
            return await _instrumentor()[1](sending.send_async, instance, args, kwargs)
        except Exception as error:
            sending.forgive(error)
        return sending.response if sending.started else await sending.send_async(*args, **kwargs)


def _guard_attempt(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The client builds a request for every attempt, so its own retries stop here too."""
    with shielded("checking for a kill"):
        options = args[0] if args else kwargs["options"]
        if call := in_flight.get():
            call.check()
        elif options.method.lower() == "post" and str(options.url).endswith(_MODEL_PATHS):
            if str(options.url).endswith("/responses"):
                warn_once("responses", "Loopstop does not trace the Responses API. Only orders apply to it.")
            runtime = lifecycle.runtime()
            runtime.gate.await_orders()
            with runtime.lock:
                conversation = runtime.conversations.in_scope()
            runtime.gate.check(conversation)
    return wrapped(*args, **kwargs)


def _open(kwargs: dict[str, Any]) -> ModelCall | None:
    for name in ("messages", "tools"):
        if isinstance(kwargs.get(name), Iterator):
            # The instrumentor would use it up before the client could send it.
            kwargs[name] = list(kwargs[name])
    with shielded("reading a request"):
        messages = _items(kwargs.get("messages"))
        return ModelCall(
            lifecycle.runtime(), list(map(_message, messages)), messages[-1] if messages else None
        )
    return None


def _message(message: object) -> Message:
    role, content = _field(message, "role"), _field(message, "content")
    if isinstance(content, list | tuple):
        content = "".join(str(_field(part, "text") or media(part)) for part in content)
    if role in ("tool", "function"):
        return Message("tool", results=[ToolResult(str(_field(message, "tool_call_id") or ""), content)])
    calls = [_call(_field(c, "id"), _field(c, "function")) for c in _items(_field(message, "tool_calls"))]
    if legacy := _field(message, "function_call"):
        calls.append(_call("", legacy))
    return Message(str(role), content if isinstance(content, str) else "", calls)


def _call(call_id: object, function: object) -> ToolCall:
    arguments = _field(function, "arguments")
    return ToolCall(
        str(call_id or ""), str(_field(function, "name") or ""), "{}" if arguments == "" else arguments
    )


def _items(value: object) -> list[Any]:
    # Anything else may be an iterator, which reading would use up.
    return list(value) if isinstance(value, list | tuple | deque) else []


def _field(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
