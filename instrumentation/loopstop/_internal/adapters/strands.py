"""Strands Agents. Every way of calling an agent, a swarm or a graph ends in its `stream_async`."""

import logging
import secrets
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from loopstop._internal import lifecycle
from loopstop._internal.adapters import argument, wrap_on_import
from loopstop._internal.agent_run import Entry, async_entry_point, async_streaming_entry_point
from loopstop._internal.content import as_text
from loopstop._internal.errors import kill_within, shielded
from loopstop._internal.exchange import Answer, Request
from loopstop._internal.formats import Body, converse, record
from loopstop._internal.framework_model import FrameworkModelCall
from loopstop._internal.stepping import stepped_async
from loopstop._internal.subclasses import wrap_in_subclasses
from loopstop._internal.tool_call import ToolCall, ToolUse
from loopstop_detection.messages import Message

# What Strands calls an agent, a team or a session that its user has not named.
_DEFAULTS = ("Strands Agents", "default_swarm", "default_graph", "default-session")
# These log a member's kill as a failure, most of them with a traceback.
_LOGGERS = ("multiagent.swarm", "multiagent.graph", "agent._agent_as_tool", "tools.executors._executor")

_sessions: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def install() -> None:
    wrap_on_import(
        "strands.agent.agent",
        {
            "Agent.stream_async": async_streaming_entry_point(partial(_agent, 0)),
            "Agent.structured_output_async": async_entry_point(partial(_agent, 1)),
        },
    )
    wrap_on_import("strands.multiagent.swarm", {"Swarm.stream_async": async_streaming_entry_point(_team)})
    wrap_on_import("strands.multiagent.graph", {"Graph.stream_async": async_streaming_entry_point(_team)})
    wrap_on_import("strands.tools.executors._executor", {"_run_tool": _run_tool})
    wrap_in_subclasses(
        import_module("strands.models.model").Model,
        {"stream": _stream, "structured_output": _structured_output},
    )
    for name in _LOGGERS:
        logging.getLogger(f"strands.{name}").addFilter(lambda _: not kill_within(sys.exception()))


def _agent(position: int, agent: Any, args: Any, kwargs: Any) -> Entry:
    prompt = _prompt(argument(args, kwargs, position, "prompt"))
    # An agent keeps its messages from call to call, and is one conversation until they are cleared.
    if not agent.messages or agent not in _sessions:
        _sessions[agent] = secrets.token_hex(16)
    session = _chosen(getattr(agent._session_manager, "session_id", None)) or _sessions[agent]
    return Entry(agent, _chosen(agent.name), prompt, session, one_conversation=True)


def _team(team: Any, args: Any, kwargs: Any) -> Entry:
    session = _chosen(getattr(team.session_manager, "session_id", None))
    return Entry(team, _chosen(team.id), _prompt(argument(args, kwargs, 0, "task")), session, is_team=True)


def _chosen(name: str | None) -> str | None:
    return None if name in _DEFAULTS else name


def _prompt(prompt: Any) -> object:
    if not isinstance(prompt, list):
        return prompt
    blocks = [block for item in map(record, prompt) for block in item.get("content", [item])]
    # An answer to an interrupt resumes the work.
    return converse.read_content([block for block in blocks if "interruptResponse" not in block]) or None


async def _run_tool(wrapped: Any, _: Any, args: Any, kwargs: Any) -> AsyncIterator[Any]:
    await lifecycle.await_orders()
    call, last = ToolCall(lambda: _tool_use(args[0].tool_use)), []
    with call.ending():
        try:
            steps = stepped_async(lambda: wrapped(*args, **kwargs), partial(call.inside, awaited=True))
            async with aclosing(steps) as events:
                async for event in events:
                    # Held back until the call is on record, since its reader may never come back for more.
                    if _ends(call, event):
                        last.append(event)
                    else:
                        yield event
        except import_module("strands.interrupt").InterruptException:
            call.paused()
            raise
    for event in last:
        yield event


def _tool_use(use: Any) -> ToolUse:
    target = record(use.get("input")).get("agent_name") if use["name"] == "handoff_to_agent" else None
    return ToolUse(use["name"], use.get("input"), use.get("toolUseId", ""), hands_to=str(target or ""))


def _ends(call: ToolCall, event: Any) -> bool:
    with shielded("noting a tool's result"):
        if "tool_interrupt_event" in event:
            call.paused()
            return True
        if result := event.get("tool_result"):
            call.returned(converse.read_content(result.get("content")), result.get("status") == "error")
            return True
    return False


class _Cancellation(threading.Event):
    """Bedrock's reply is read on a thread, which only this can end. The agent's own is cleared too soon."""

    def __init__(self, agents: threading.Event) -> None:
        super().__init__()
        self._agents = agents

    def is_set(self) -> bool:
        return super().is_set() or self._agents.is_set()


async def _stream(wrapped: Any, model: Any, args: Any, kwargs: Any) -> AsyncIterator[Any]:
    body: Body = {}
    signal = None
    if kwargs.get("cancel_signal") and wrapped.__module__ == "strands.models.bedrock":
        kwargs = {**kwargs, "cancel_signal": (signal := _Cancellation(kwargs["cancel_signal"]))}
    events = _gated(
        lambda: wrapped(*args, **kwargs),
        lambda: _request(model, argument(args, kwargs, 0, "messages"), args, kwargs),
        partial(converse.add_event, body),
        partial(converse.read_answer, body),
    )
    try:
        async with aclosing(events):
            async for event in events:
                yield event
    except BaseException as error:
        if signal and kill_within(error):
            signal.set()
        raise


def _structured_output(wrapped: Any, model: Any, args: Any, kwargs: Any) -> AsyncIterator[Any]:
    seen: Body = {}
    return _gated(
        lambda: wrapped(*args, **kwargs),
        lambda: _request(model, argument(args, kwargs, 1, "prompt"), args, kwargs),
        seen.update,
        lambda: Answer(Message("assistant", as_text(seen.get("output")) or "")),
    )


async def _gated(
    start: Callable[[], Any],
    read_request: Callable[[], Request],
    note: Callable[[Any], object],
    read_answer: Callable[[], Answer],
) -> AsyncGenerator[Any, None]:
    await lifecycle.await_orders()
    call = FrameworkModelCall(read_request)
    async with aclosing(call.streamed(start)) as events:
        async for event in events:
            with shielded("reading a stream"):
                note(event)
            yield event
    call.answered(read_answer)


def _request(model: Any, messages: Any, args: Any, kwargs: Any) -> Request:
    system = [{"text": argument(args, kwargs, 2, "system_prompt") or ""}]
    model_id = record(model.get_config()).get("model_id")
    request = converse.read_request({"modelId": model_id, "system": system, "messages": messages})
    provider = type(model).__name__.removesuffix("Model").lower()
    request.provider = "aws.bedrock" if provider == "bedrock" else provider
    return request
