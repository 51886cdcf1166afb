"""Pydantic AI."""

import hashlib
import re
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from importlib import import_module
from typing import Any

import orjson

from loopstop._internal import lifecycle
from loopstop._internal.adapters import wrap_on_import
from loopstop._internal.agent_run import AgentRun, Entry
from loopstop._internal.content import as_text
from loopstop._internal.errors import shielded
from loopstop._internal.exchange import Answer, Request
from loopstop._internal.framework_model import FrameworkModelCall
from loopstop._internal.subclasses import wrap_in_subclasses
from loopstop._internal.tool_call import ToolCall, ToolUse
from loopstop_detection import messages
from loopstop_detection.messages import Message, ToolResult

# The UUIDv7 that a conversation gets when nobody names it. A stock history gives strangers the same one.
_MADE_UP_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")


def install() -> None:
    # Every way of running an agent goes through `iter`.
    wrap_on_import("pydantic_ai.agent", {"Agent.iter": _iter})
    wrap_on_import("pydantic_ai.tool_manager", {"ToolManager.execute_tool_call": _call_tool})
    model = import_module("pydantic_ai.models").Model
    wrap_in_subclasses(model, {"request": _ask, "request_stream": _ask_streamed})


def _iter(wrapped: Any, agent: Any, args: Any, kwargs: Any) -> Any:
    return _running(agent, wrapped(*args, **kwargs), dict(zip(["user_prompt"], args, strict=False)) | kwargs)


@asynccontextmanager
async def _running(self: Any, run: Any, given: Mapping[str, Any]) -> AsyncIterator[Any]:
    """An unnamed agent is named after its caller's variable, and skips frames in which it is `self`."""
    if self.name is None and given.get("infer_name", True):
        with shielded("naming an agent"):
            self._infer_name(sys._getframe(1))
    await lifecycle.await_orders()
    with AgentRun(lambda: _describe(self, given)).whole():
        async with run as steps:
            yield steps


def _describe(agent: Any, given: Mapping[str, Any]) -> Entry:
    conversation, asked = given.get("conversation"), given.get("user_prompt")
    history = list(given.get("message_history") or getattr(conversation, "messages", ()))
    prompt = None if asked is None else _text(asked)
    if prompt is None and history and history[-1].kind == "request":
        # The adapters for chat interfaces put the prompt in the history.
        prompt = next((said.text for said in _read(history[-1]) if said.role == "user"), None)
    session = given.get("conversation_id") or getattr(conversation, "conversation_id", None)
    if session is None and history:
        inherited = getattr(history[-1], "conversation_id", None)
        session = None if _MADE_UP_ID.fullmatch(inherited or "") else inherited
    return Entry(
        # Not the agent, which the caller may run again inside its own `async with`.
        object(),
        agent.name,
        prompt,
        None if session == "new" else session,
        user=str(given.get("user_id") or ""),
        unwinds=False,
    )


async def _call_tool(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def describe() -> ToolUse:
        asked = (args[0] if args else kwargs["validated"]).call
        return ToolUse(asked.tool_name, asked.args or "{}", asked.tool_call_id)

    await lifecycle.await_orders()
    library, call = import_module("pydantic_ai"), ToolCall(describe)
    with call.running(awaited=True):
        try:
            result = await wrapped(*args, **kwargs)
        except (library.ApprovalRequired, library.CallDeferred):
            call.paused()
            raise
        with shielded("reading a tool's result"):
            call.returned(_as_sent(result))
        return result


def _as_sent(result: Any) -> object:
    """What the model is shown. A `ToolReturn` also holds metadata, which is the application's alone."""
    if isinstance(result, import_module("pydantic_ai").ToolReturn):
        result = [result.return_value, _text(result.content)] if result.content else result.return_value
    try:
        return result if isinstance(result, str) else orjson.dumps(result, _jsonable).decode()
    except TypeError:
        return result


def _jsonable(value: object) -> object:
    if isinstance(value, Iterator):
        raise TypeError("to read it would use it up")
    if isinstance(value, bytes):
        return f"[media_{hashlib.sha256(value).hexdigest()[:16]}]"
    return import_module("pydantic_core").to_jsonable_python(value, bytes_mode="base64")


async def _ask(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
    await lifecycle.await_orders()
    call = FrameworkModelCall(partial(_read_request, model, args, kwargs))
    with call.inside(awaited=True):
        response = await wrapped(*args, **kwargs)
    call.answered(partial(_read_answer, response))
    return response


@asynccontextmanager
async def _ask_streamed(wrapped: Any, model: Any, args: Any, kwargs: Any) -> AsyncIterator[Any]:
    await lifecycle.await_orders()
    call = FrameworkModelCall(partial(_read_request, model, args, kwargs))
    async with AsyncExitStack() as stack:
        with call.inside(awaited=True):
            stream = await stack.enter_async_context(wrapped(*args, **kwargs))

        def note_answer() -> None:
            call.answered(lambda: _read_answer(stream.get()))

        async def events(start: Any) -> AsyncIterator[Any]:
            async with aclosing(call.streamed(start)) as plain:
                async for event in plain:
                    yield event
            note_answer()

        if not call.is_traced:
            with shielded("following a stream"):
                stream._get_event_iterator = partial(events, stream._get_event_iterator)
            # For a reader that leaves before the end.
            stack.callback(note_answer)
        yield stream


def _read_request(model: Any, args: Any, kwargs: Any) -> Request:
    history = args[0] if args else kwargs["messages"]
    said = [one for message in history for one in _read(message)]
    if instructions := history and getattr(history[-1], "instructions", None):
        said.insert(0, Message("system", instructions))
    return Request(model.model_name, said, model.system)


def _read_answer(response: Any) -> Answer:
    answer = Answer(
        next(_read(response)),
        model=response.model_name or "",
        id=response.provider_response_id or "",
        finish_reason=response.finish_reason or "",
    )
    # A provider that reports no usage is given zeros.
    if (usage := response.usage).input_tokens or usage.output_tokens:
        answer.input_tokens, answer.output_tokens = usage.input_tokens, usage.output_tokens
        answer.cache_read_tokens, answer.cache_write_tokens = (
            usage.cache_read_tokens,
            usage.cache_write_tokens,
        )
    return answer


def _read(message: Any) -> Iterator[Message]:
    if message.kind == "response":
        text = "".join(part.content for part in message.parts if part.part_kind == "text")
        calls = [
            messages.ToolCall(part.tool_call_id, part.tool_name, part.args or "{}")
            for part in message.parts
            if part.part_kind == "tool-call"
        ]
        yield Message("assistant", text, calls)
        return
    for part in message.parts:
        match part.part_kind:
            case "system-prompt":
                yield Message("system", part.content)
            case "user-prompt":
                yield Message("user", _text(part.content))
            case "tool-return":
                yield Message("tool", results=[ToolResult(part.tool_call_id, _as_sent(part.content))])
            case "retry-prompt" if part.tool_name:
                yield Message("tool", results=[ToolResult(part.tool_call_id, part.model_response())])
            case "retry-prompt" | "retry-feedback":
                yield Message("user", part.model_response())


def _text(content: Any) -> str:
    """A prompt is text, or a list of texts and files."""
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        return "\n".join(map(_text, content))
    # A file's identifier is a digest of its address or its bytes, unless the user chose one.
    if identifier := getattr(content, "identifier", None):
        return f"[media_{identifier}]"
    return as_text(getattr(content, "content", None)) or ""
