"""The classic `AgentExecutor`. Its models and tools are LangChain's."""

from collections.abc import AsyncIterator, Iterator, Mapping
from functools import partial
from typing import Any

from loopstop._internal import laps
from loopstop._internal.adapters import wrap_on_import
from loopstop._internal.agent_run import (
    Entry,
    async_entry_point,
    async_streaming_entry_point,
    entry_point,
    streaming_entry_point,
)
from loopstop._internal.stepping import stepped, stepped_async


def install() -> None:
    wrap_on_import(
        "langchain_classic.agents.agent",
        {
            "AgentExecutor._call": entry_point(_called),
            "AgentExecutor._acall": async_entry_point(_called),
            "AgentExecutor._iter_next_step": _lap,
            "AgentExecutor._aiter_next_step": _lap_async,
        },
    )
    wrap_on_import(
        "langchain_classic.agents.agent_iterator",
        {
            "AgentExecutorIterator.__iter__": streaming_entry_point(_iterated),
            "AgentExecutorIterator.__aiter__": async_streaming_entry_point(_iterated),
        },
    )


def _called(executor: Any, args: Any, kwargs: Any) -> Entry:
    return _entry(executor, args[0] if args else kwargs["inputs"])


def _iterated(iterator: Any, _args: Any, _kwargs: Any) -> Entry:
    return _entry(iterator.agent_executor, iterator.inputs)


def _entry(executor: Any, inputs: Mapping[str, Any]) -> Entry:
    return Entry(executor, executor.name, inputs.get("input", inputs))


# A ReAct agent puts its history in one prompt, which it writes afresh for each step.
def _lap(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    return stepped(partial(wrapped, *args, **kwargs), laps.visit("agent"))


def _lap_async(wrapped: Any, _: Any, args: Any, kwargs: Any) -> AsyncIterator[Any]:
    return stepped_async(partial(wrapped, *args, **kwargs), laps.visit("agent"))
