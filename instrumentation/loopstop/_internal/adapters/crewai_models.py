"""CrewAI's `BaseLLM`, behind which are LiteLLM, Bedrock, Gemini, Azure and models of the user's own."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from loopstop._internal import lifecycle
from loopstop._internal.adapters import argument, wrap_on_import
from loopstop._internal.content import as_text
from loopstop._internal.errors import shielded
from loopstop._internal.exchange import Answer, Request
from loopstop._internal.formats import chat_completions
from loopstop._internal.framework_model import FrameworkModelCall
from loopstop._internal.subclasses import wrap_in_subclasses
from loopstop_detection.messages import Message, ToolCall


@dataclass
class _Call:
    gated: FrameworkModelCall
    # A model's own totals are shared by every agent that uses it.
    usage: list[Any] = field(default_factory=list)

    def answered(self, reply: object) -> None:
        self.gated.answered(lambda: _answer(reply, self.usage))


_current: ContextVar[_Call | None] = ContextVar("loopstop_crewai_call", default=None)


def install() -> None:
    module = "crewai.llms.base_llm"
    wrap_in_subclasses(import_module(module).BaseLLM, {"call": _call, "acall": _call_async})
    wrap_on_import(
        module,
        {
            "BaseLLM._track_token_usage_internal": _note_usage,
            "BaseLLM._emit_stream_chunk_event": _chunk,
            "run_with_rate_limit_retry": _attempts,
            "arun_with_rate_limit_retry": _attempts,
        },
    )


def read_call(asked: object) -> ToolCall | None:
    """Each provider's tool calls come in its own shape."""
    parts = import_module("crewai.utilities.agent_utils").extract_tool_call_info(asked)
    return ToolCall(parts[0] or "", parts[1], parts[2] or "{}") if parts else None


def read_text_calls(text: str) -> list[ToolCall]:
    """A model with no tool calls of its own writes "Action:" and "Action Input:"."""
    parser = import_module("crewai.agents.parser")
    with suppress(parser.OutputParserError):
        if isinstance(action := parser.parse(text), parser.AgentAction):
            return [read_action(action)]
    return []


def read_action(action: Any) -> ToolCall:
    name = import_module("crewai.utilities.string_utils").sanitize_tool_name(action.tool)
    return ToolCall("", name, action.tool_input)


def _call(wrapped: Any, llm: Any, args: Any, kwargs: Any) -> Any:
    with _calling(llm, argument(args, kwargs, 0, "messages"), awaited=False) as call:
        reply = wrapped(*args, **kwargs)
    call.answered(reply)
    return reply


async def _call_async(wrapped: Any, llm: Any, args: Any, kwargs: Any) -> Any:
    await lifecycle.await_orders()
    with _calling(llm, argument(args, kwargs, 0, "messages"), awaited=True) as call:
        reply = await wrapped(*args, **kwargs)
    call.answered(reply)
    return reply


@contextmanager
def _calling(llm: Any, messages: Any, awaited: bool) -> Iterator[_Call]:
    call, outer = _Call(FrameworkModelCall(lambda: _request(llm, messages))), _current.get()
    _current.set(call)
    try:
        with call.gated.inside(awaited):
            yield call
    finally:
        _current.set(outer)


def _note_usage(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if call := _current.get():
        call.usage.append(argument(args, kwargs, 0, "usage_data"))
    return wrapped(*args, **kwargs)


def _chunk(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    _check()
    return wrapped(*args, **kwargs)


def _attempts(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """CrewAI tries a throttled call again, below the hook on `call`."""

    def attempt() -> Any:
        _check()
        return args[0]()

    return wrapped(attempt, *args[1:], **kwargs) if args else wrapped(**kwargs)


def _check() -> None:
    if call := _current.get():
        call.gated.check()


def _request(llm: Any, messages: Any) -> Request:
    listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    request = chat_completions.read_request({"model": llm.model, "messages": listed})
    request.provider = str(llm.provider or "")
    return request


def _answer(reply: object, usage: list[Any]) -> Answer:
    calls = [call for one in reply if (call := read_call(one))] if isinstance(reply, list) else []
    answer = Answer(Message("assistant", "" if calls else as_text(reply) or "", calls))
    read_usage = import_module("crewai.types.usage_metrics").UsageMetrics.from_provider_dict
    with shielded("reading a reply's usage"):
        if counts := [one for one in map(read_usage, usage) if one]:
            answer.input_tokens = sum(one.prompt_tokens for one in counts)
            answer.output_tokens = sum(one.completion_tokens for one in counts)
            answer.cache_read_tokens = sum(one.cached_prompt_tokens for one in counts)
            answer.cache_write_tokens = sum(one.cache_creation_tokens for one in counts)
    return answer
