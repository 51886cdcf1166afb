"""LangChain's models and tools, wherever they are called from."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, closing, contextmanager
from contextvars import ContextVar
from typing import Any

from loopstop._internal import laps, lifecycle
from loopstop._internal.adapters import wrap_on_import
from loopstop._internal.errors import Unwind, shielded
from loopstop._internal.exchange import Answer
from loopstop._internal.formats.langchain_messages import read_answer, read_request, text_of
from loopstop._internal.framework_model import FrameworkModelCall
from loopstop._internal.stepping import stepped
from loopstop._internal.tool_call import ToolCall, ToolUse

_generating: ContextVar[FrameworkModelCall | None] = ContextVar("loopstop_langchain_model", default=None)
_unwinds: ContextVar[list[Unwind] | None] = ContextVar("loopstop_langchain_unwinds", default=None)


def install() -> None:
    wrap_on_import(
        "langchain_core.language_models.chat_models",
        {
            "BaseChatModel._generate_with_cache": _generate,
            "BaseChatModel._agenerate_with_cache": _generate_async,
            "BaseChatModel.agenerate": _gather,
            "BaseChatModel.stream": _stream,
            "BaseChatModel.astream": _stream_async,
        },
    )
    wrap_on_import(
        "langchain_core.language_models.llms",
        {
            "BaseLLM._generate_helper": _generate,
            "BaseLLM._agenerate_helper": _generate_async,
            "BaseLLM.stream": _stream,
            "BaseLLM.astream": _stream_async,
        },
    )
    wrap_on_import("langchain_core.callbacks.manager", {"CallbackManagerForLLMRun.on_llm_new_token": _token})
    wrap_on_import("langchain_core.tools.base", {"BaseTool.run": _run_tool, "BaseTool.arun": _run_tool_async})


def is_a(value: object, class_name: str) -> bool:
    """By name, since the class may be of a package that is not installed."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def _generate(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
    call = FrameworkModelCall(lambda: read_request(model, args[0] if args else kwargs["messages"]))
    with call.inside(), _watching_tokens(call):
        result = wrapped(*args, **kwargs)
    call.answered(lambda: _first_answer(result))
    return result


async def _generate_async(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
    await lifecycle.await_orders()
    try:
        call = FrameworkModelCall(lambda: read_request(model, args[0] if args else kwargs["messages"]))
        with call.inside(awaited=True):
            result = await wrapped(*args, **kwargs)
        call.answered(lambda: _first_answer(result))
    except Unwind as unwind:
        if (unwinds := _unwinds.get()) is None or not is_a(model, "BaseChatModel"):
            raise
        unwinds.append(unwind)
        raise unwind.killed from None
    return result


async def _gather(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """`agenerate` takes what is not an Exception for a result, so an Unwind crosses it as an AgentKilled."""
    outer = _unwinds.get()
    unwinds: list[Unwind] = []
    _unwinds.set(unwinds)
    try:
        return await wrapped(*args, **kwargs)
    except Exception:
        if unwinds:
            raise unwinds[0] from None
        raise
    finally:
        _unwinds.set(outer)


def _first_answer(result: Any) -> Answer:
    first = result.generations[0]
    return read_answer(first[0].text if isinstance(first, list) else first.message)


@contextmanager
def _watching_tokens(call: FrameworkModelCall) -> Iterator[None]:
    outer = _generating.get()
    _generating.set(call)
    try:
        yield
    finally:
        _generating.set(outer)


def _token(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """In a graph that streams its messages, `invoke` reads a stream of which only callbacks are told."""
    if call := _generating.get():
        call.check()
    return wrapped(*args, **kwargs)


def _stream(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    call, chunks = _streamed_call(model, args, kwargs), []
    with closing(stepped(lambda: wrapped(*args, **kwargs), call.inside)) as stream:
        for chunk in stream:
            call.check()
            chunks.append(chunk)
            yield chunk
    call.answered(lambda: _joined(chunks))


async def _stream_async(wrapped: Any, model: Any, args: Any, kwargs: Any) -> AsyncIterator[Any]:
    await lifecycle.await_orders()
    call, chunks = _streamed_call(model, args, kwargs), []
    async with aclosing(call.streamed(lambda: wrapped(*args, **kwargs))) as stream:
        async for chunk in stream:
            chunks.append(chunk)
            yield chunk
    call.answered(lambda: _joined(chunks))


def _streamed_call(model: Any, args: Any, kwargs: Any) -> FrameworkModelCall:
    asked = args[0] if args else kwargs.get("input")
    # The reader may add to its list before the stream ends.
    asked = list(asked) if isinstance(asked, list) else asked
    return FrameworkModelCall(lambda: read_request(model, model._convert_input(asked).to_messages()))


def _joined(chunks: list[Any]) -> Answer:
    if not chunks or isinstance(chunks[0], str):
        return read_answer("".join(chunks))
    return read_answer(chunks[0] + chunks[1:] if chunks[1:] else chunks[0])


def _run_tool(wrapped: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    call = ToolCall(lambda: _use(tool, args, kwargs))
    with call.running(), _steering(call):
        result = wrapped(*args, **kwargs)
        _returned(call, result)
    return result


async def _run_tool_async(wrapped: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    await lifecycle.await_orders()
    call = ToolCall(lambda: _use(tool, args, kwargs))
    with call.running(awaited=True), _steering(call):
        result = await wrapped(*args, **kwargs)
        _returned(call, result)
    return result


def _use(tool: Any, args: Any, kwargs: Any) -> ToolUse:
    arguments = args[0] if args else kwargs.get("tool_input")
    if isinstance(arguments, dict) and hasattr(tool, "_filter_injected_args"):
        # The graph's state and store, which the model neither sent nor sees.
        arguments = tool._filter_injected_args(arguments)
    return ToolUse(tool.name, arguments, str(kwargs.get("tool_call_id") or ""))


@contextmanager
def _steering(call: ToolCall) -> Iterator[None]:
    """LangGraph interrupts and redirects by exceptions, which are no failure of the tool."""
    try:
        yield
    except Exception as error:
        if is_a(error, "GraphBubbleUp"):
            call.paused()
        raise


def _returned(call: ToolCall, result: Any) -> None:
    with shielded("reading a tool's result"):
        if is_a(result, "Command") and result.graph and isinstance(result.goto, str) and result.goto:
            call.handed_to(laps.agent_at(result.goto))
            # The rest of the update is the giver's whole state.
            call.returned(_update(result).get("messages", ""))
        else:
            call.returned(_plain(result), failed=is_a(result, "ToolMessage") and result.status == "error")


def _plain(result: Any) -> object:
    if is_a(result, "ToolMessage"):
        return text_of(result)
    if is_a(result, "Command"):
        update = _update(result)
        if update.keys() == {"messages"} and not result.goto:
            return update["messages"]
        return {"update": update, "goto": result.goto}
    if isinstance(result, list) and result and is_a(result[0], "ToolOutputMixin"):
        return [_plain(part) for part in result]
    return result


def _update(command: Any) -> dict[str, Any]:
    """Of its messages only the last is kept, which is the tool's own."""
    update = dict(command.update) if isinstance(command.update, Mapping) else {"state": command.update}
    if isinstance(messages := update.get("messages"), list) and messages:
        last = messages[-1]
        update["messages"] = last.get("content") if isinstance(last, Mapping) else _plain(last)
    return update
