"""The OpenAI Agents SDK."""

from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from functools import partial
from importlib import import_module
from typing import Any

from loopstop._internal import lifecycle
from loopstop._internal.adapters import wrap_on_import
from loopstop._internal.agent_run import Entry, async_entry_point, hand_over
from loopstop._internal.content import as_text
from loopstop._internal.errors import AgentKilled, shielded
from loopstop._internal.exchange import Answer, Request
from loopstop._internal.formats import responses
from loopstop._internal.framework_model import FrameworkModelCall
from loopstop._internal.subclasses import wrap_in_subclasses
from loopstop._internal.tool_call import ToolCall, ToolUse
from loopstop_detection.messages import Message

_ACTIONS = ("ApplyPatch", "Computer", "CustomTool", "LocalShell", "Shell")
# Older versions have no such function, and call one that returns the bare output.
_INVOKE = "_invoke_function_tool_with_metadata"
_LAST_EVENTS = ("response.completed", "response.incomplete")
# What the SDK calls every response of a provider that has no ids.
_NO_ID = "__fake_id__"


def install() -> None:
    wrap_in_subclasses(
        import_module("agents").Model, {"get_response": _ask, "stream_response": _ask_streamed}
    )
    # `run_sync` and `as_tool` end up in one of these two.
    wrap_on_import("agents.run", {"AgentRunner.run": _run, "start_streaming": _run_streamed})
    tools = "agents.run_internal.tool_execution"
    invoke = _INVOKE if hasattr(import_module(tools), _INVOKE) else "invoke_function_tool"
    wrap_on_import(tools, {invoke: partial(_call_function, invoke == _INVOKE)})
    wrap_on_import("agents.run_internal.tool_actions", {f"{kind}Action.execute": _act for kind in _ACTIONS})
    wrap_on_import("agents.run_internal.turn_resolution", {"execute_handoffs": _hand_off})


def _describe(_: Any, args: Any, kwargs: Any) -> Entry:
    given = dict(zip(("starting_agent", "input"), args, strict=False)) | kwargs
    agent, asked = given.get("starting_agent"), given.get("input", given.get("starting_input"))
    state = asked if hasattr(asked, "_current_agent") else None
    if given.get("is_resumed_state"):
        state = given["run_state"]
    if state is not None:
        agent, asked = state._current_agent or agent, None
    elif isinstance(asked, list):
        asked = next((said.text for said in reversed(_read(asked)) if said.role == "user"), None)
    # The owner is not the agent, which a guardrail or a hook may well run again.
    return Entry(object(), getattr(agent, "name", None), asked, _session_of(given))


def _session_of(given: Mapping[str, Any]) -> object:
    config, stored = given.get("run_config"), None
    with suppress(AttributeError, ValueError):  # A conversation that OpenAI keeps has no id at first.
        stored = given.get("session").session_id  # type: ignore[union-attr]
    group = config.get("group_id") if isinstance(config, dict) else getattr(config, "group_id", None)
    return given.get("conversation_id") or stored or group


_run = async_entry_point(_describe)


async def _run_streamed(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """This is the task behind `run_streamed`, and `stream_events` raises whatever it ends with."""
    try:
        return await _run(wrapped, instance, args, kwargs)
    except AgentKilled:
        with shielded("ending a stream"):
            # A run that was refused at the start, or unwound while it tidied up, has not woken its reader.
            if not (result := kwargs["streamed_result"]).is_complete:
                result.is_complete = True
                result._event_queue.put_nowait(import_module("agents.result").QueueCompleteSentinel())
        raise


async def _call_function(with_metadata: bool, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def describe() -> ToolUse:
        return ToolUse(kwargs["function_tool"].name, kwargs["arguments"], kwargs["context"].tool_call_id)

    await lifecycle.await_orders()
    call = ToolCall(describe)
    with call.running(awaited=True):
        outcome = await wrapped(*args, **kwargs)
        with shielded("reading a tool's result"):
            output = outcome.output if with_metadata else outcome
            if output is None and _awaits_approval(kwargs["context"]):
                call.paused()
            else:
                # The model is sent its `str`, so that is faithful enough for what has no JSON.
                call.returned(
                    as_text(output) or str(output), with_metadata and outcome.is_sdk_generated_error
                )
        return outcome


def _awaits_approval(context: Any) -> bool:
    """Whether this tool is an agent, and one of that agent's own tools is waiting for a person."""
    state = import_module("agents.agent_tool_state")
    scope = state.get_agent_tool_state_scope(context)
    nested = context.tool_call and state.peek_agent_tool_run_result(context.tool_call, scope_id=scope)
    return bool(getattr(nested, "interruptions", None))


async def _act(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """A tool that is not a function: a shell, a computer, an editor or one that takes free text."""

    def describe() -> ToolUse | None:
        asked = _read([(kwargs.get("call") or kwargs["action"]).tool_call])
        return next((ToolUse(one.name, one.arguments, one.id) for said in asked for one in said.calls), None)

    await lifecycle.await_orders()
    call = ToolCall(describe)
    with call.running(awaited=True):
        item = await wrapped(*args, **kwargs)
        with shielded("reading a tool's result"):
            if item.type == "tool_approval_item":
                call.paused()
            else:
                call.returned(_plain(item.raw_item).get("output"))
        return item


async def _hand_off(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def describe() -> ToolUse:
        first = kwargs["run_handoffs"][0]
        asked = first.tool_call
        return ToolUse(asked.name, asked.arguments or "{}", asked.call_id, hands_to=first.handoff.agent_name)

    await lifecycle.await_orders()
    call = ToolCall(describe)
    with call.running(awaited=True):
        step = await wrapped(*args, **kwargs)
    with shielded("noting a hand-off"):
        if taker := getattr(step.next_step, "new_agent", None):
            hand_over(taker.name)
    return step


async def _ask(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
    await lifecycle.await_orders()
    call = FrameworkModelCall(partial(_read_request, model, args, kwargs))
    with call.inside(awaited=True):
        response = await wrapped(*args, **kwargs)
    call.answered(lambda: _read_answer(response, response.response_id))
    return response


async def _ask_streamed(wrapped: Any, model: Any, args: Any, kwargs: Any) -> AsyncIterator[Any]:
    await lifecycle.await_orders()
    call = FrameworkModelCall(partial(_read_request, model, args, kwargs))
    async with aclosing(call.streamed(lambda: wrapped(*args, **kwargs))) as events:
        async for event in events:
            if getattr(event, "type", None) in _LAST_EVENTS:
                call.answered(partial(_read_last_event, event))
            yield event


def _read_request(model: Any, args: Any, kwargs: Any) -> Request:
    given = dict(zip(("system_instructions", "input"), args, strict=False)) | kwargs
    name, said = getattr(model, "model", None), given.get("input") or []
    return responses.read_request(
        {
            "model": name if isinstance(name, str) else type(model).__name__,
            "instructions": given.get("system_instructions"),
            "input": said if isinstance(said, str) else list(map(_plain, said)),
            "previous_response_id": given.get("previous_response_id"),
            "conversation": given.get("conversation_id"),
        }
    )


def _read_last_event(event: Any) -> Answer:
    return _read_answer(event.response, event.response.id)


def _read_answer(response: Any, response_id: str | None) -> Answer:
    said = _read(response.output) or [Message("assistant")]
    answer = Answer(said[-1], id="" if response_id in (None, _NO_ID) else str(response_id))
    # A provider that reports no usage is given zeros.
    if (usage := response.usage) and (usage.input_tokens or usage.output_tokens):
        answer.input_tokens, answer.output_tokens = usage.input_tokens, usage.output_tokens
        answer.cache_read_tokens = getattr(usage.input_tokens_details, "cached_tokens", None)
    return answer


def _read(items: list[Any]) -> list[Message]:
    return responses.read_items(map(_plain, items))


def _plain(item: Any) -> Mapping[str, Any]:
    return item if isinstance(item, Mapping) else dict(item.model_dump(warnings=False))
