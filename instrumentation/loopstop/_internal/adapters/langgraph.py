"""LangGraph's graphs, which `create_agent` and the functional API build too.

Every way of calling one ends in `stream` or `astream`, and every node is run by `run_with_retry`.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from loopstop._internal import laps, lifecycle
from loopstop._internal.adapters import wrap_on_import
from loopstop._internal.adapters.langchain import is_a
from loopstop._internal.agent_run import Entry, async_streaming_entry_point, streaming_entry_point
from loopstop._internal.belonging import current_scope
from loopstop._internal.errors import AgentKilled, Unwind, kill_within, shielded
from loopstop._internal.formats.langchain_messages import read_message

_DEFAULT_NAME = "LangGraph"


def install() -> None:
    wrap_on_import(
        "langgraph.pregel.main",
        {
            "Pregel.stream": streaming_entry_point(_entry),
            "Pregel.astream": async_streaming_entry_point(_entry),
        },
    )
    wrap_on_import(
        "langgraph.pregel._runner", {"run_with_retry": _run_node, "arun_with_retry": _run_node_async}
    )
    wrap_on_import(
        "langgraph.prebuilt.tool_node", {"ToolNode._run_one": _answer, "ToolNode._arun_one": _answer_async}
    )


def _entry(graph: Any, args: Any, kwargs: Any) -> Entry:
    given = dict(zip(("input", "config"), args, strict=False)) | kwargs
    around = import_module("langchain_core.runnables.config").var_child_runnable_config.get()
    return Entry(
        graph,
        # A subgraph with no name of its own goes by its node's.
        agent=graph.name if graph.name not in (None, _DEFAULT_NAME) else laps.current_node(),
        prompt=_prompt(given.get("input")),
        session=_thread_id(given.get("config"), graph.config, around),
        steers_by=(import_module("langgraph.errors").GraphBubbleUp,),
    )


def _thread_id(*configs: object) -> object:
    for config in configs:
        if isinstance(config, Mapping):
            for holder in (config, config.get("configurable")):
                if isinstance(holder, Mapping) and holder.get("thread_id") not in (None, ""):
                    return holder["thread_id"]
    return None


def _prompt(given: Any) -> object:
    """None resumes the run. An approval is the same few words every time, and is no prompt."""
    if is_a(given, "Command"):
        return _prompt(given.update)
    if is_a(given, "BaseModel") and not is_a(given, "BaseMessage"):
        given = dict(given)
    if isinstance(given, Mapping):
        return {key: _without_ids(value) for key, value in given.items()}
    return _without_ids(given)


def _without_ids(value: Any) -> object:
    return [_said(item) for item in value] if isinstance(value, list) else _said(value)


def _said(value: Any) -> object:
    if is_a(value, "BaseMessage"):
        return read_message(value).identity()
    if isinstance(value, Mapping) and {"role", "content"} <= value.keys():
        return value["content"]
    return value


def _run_node(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with _admitted(args, kwargs):
        return wrapped(*args, **kwargs)


async def _run_node_async(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with _admitted(args, kwargs):
        return await wrapped(*args, **kwargs)


def _admitted(args: Any, kwargs: Any) -> AbstractContextManager[object]:
    """No node starts after a kill, but for one that has tool calls to answer."""
    with shielded("starting a node"):
        task = args[0] if args else kwargs["task"]
        if not is_a(getattr(task.proc, "steps", [task.proc])[0], "ToolNode"):
            _check()
        return laps.visit(task.name, str(task.path[:2]))()
    return nullcontext()


def _check() -> None:
    with shielded("checking for a kill"):
        if (scope := current_scope.get()) and scope.conversations and not lifecycle.is_disabled():
            lifecycle.runtime().gate.check(scope.conversations[0])


def _answer(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    try:
        return wrapped(*args, **kwargs)
    except (AgentKilled, Unwind, BaseExceptionGroup) as error:
        if refusal := _refusal(error, args):
            return refusal
        raise


async def _answer_async(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    try:
        return await wrapped(*args, **kwargs)
    except (AgentKilled, Unwind, BaseExceptionGroup) as error:
        if refusal := _refusal(error, args):
            return refusal
        raise


def _refusal(error: BaseException, args: Any) -> Any:
    """Providers reject a history in which a call has no result, so the checkpoint must get one.

    The graph stops at its next node. If only an agent inside the tool was killed, the error stands.
    """
    with shielded("answering a refused tool call"):
        try:
            if kill_within(error) and laps.current_node():
                _check()
        except Unwind as unwind:
            message = import_module("langchain_core.messages").ToolMessage
            call = args[0]
            return message(str(unwind.killed), name=call["name"], tool_call_id=call["id"], status="error")
    return None
