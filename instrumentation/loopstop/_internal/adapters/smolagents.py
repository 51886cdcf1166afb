"""smolagents. It resends its history as prose, and a CodeAgent's calls are code in the words of a reply."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from wrapt import wrap_function_wrapper

from loopstop._internal.agent_run import Entry, streaming_entry_point
from loopstop._internal.belonging import current_scope
from loopstop._internal.exchange import Answer, Request
from loopstop._internal.framework_model import FrameworkModelCall
from loopstop._internal.stepping import stepped
from loopstop._internal.subclasses import wrap_in_subclasses
from loopstop._internal.tool_call import ToolCall, ToolUse
from loopstop_detection import messages
from loopstop_detection.text import parse_json

# smolagents' own names for running a step's code, and for ending a run.
_INTERPRETER = "python_interpreter"
_FINAL_ANSWER = "final_answer"
_ROLES = {"tool-call": "assistant", "tool-response": "user"}


def install() -> None:
    # `run` comes down to this, whether it streams or not.
    wrap_function_wrapper("smolagents.agents", "MultiStepAgent._run_stream", streaming_entry_point(_entry))
    wrap_function_wrapper("smolagents.agents", "ToolCallingAgent.execute_tool_call", _asked_tool)
    wrap_function_wrapper("smolagents.tools", "Tool.__call__", _tool_in_code)
    wrap_function_wrapper("smolagents.local_python_executor", "LocalPythonExecutor.__call__", _code)
    wrap_function_wrapper("smolagents.remote_executors", "RemotePythonExecutor.__call__", _code)
    models = {"generate": _generate, "generate_stream": _generate_stream}
    wrap_in_subclasses(import_module("smolagents.models").Model, models)


def _entry(agent: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
    read_calls = _code_in if hasattr(agent, "python_executor") else _json_call_in
    return Entry(
        agent, agent.name, agent.task, one_conversation=True, calls_in_text=partial(read_calls, agent)
    )


def _code_in(agent: Any, text: str) -> list[messages.ToolCall]:
    opening, closing = agent.code_block_tags
    structured = parse_json(text)
    code = (
        structured.get("code")
        if isinstance(structured, dict)
        else text.partition(opening)[2].removesuffix(closing)
    )
    return [messages.ToolCall("", _INTERPRETER, {"code": code})] if code else []


def _json_call_in(agent: Any, text: str) -> list[messages.ToolCall]:
    """A model with no tool calling of its own writes the call as JSON."""
    with suppress(Exception):
        parse = import_module("smolagents.models").get_tool_call_from_text
        return [_call(parse(text, agent.model.tool_name_key, agent.model.tool_arguments_key), "")]
    return []


def _asked_tool(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def use() -> ToolUse | None:
        given = dict(zip(("tool_name", "arguments"), args, strict=False), **kwargs)
        return (
            None if given["tool_name"] == _FINAL_ANSWER else ToolUse(given["tool_name"], given["arguments"])
        )

    with (call := ToolCall(use)).running():
        call.returned(result := wrapped(*args, **kwargs))
    return result


def _tool_in_code(wrapped: Any, tool: Any, args: Any, kwargs: Any) -> Any:
    def use() -> ToolUse | None:
        scope = current_scope.get()
        if tool.name == _FINAL_ANSWER or (scope and scope.tool == tool.name):
            return None
        return ToolUse(tool.name, {**dict(zip(tool.inputs, args, strict=False)), **kwargs})

    with (call := ToolCall(use)).running():
        call.returned(result := wrapped(*args, **kwargs))
    return result


def _code(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with (call := ToolCall(lambda: ToolUse(_INTERPRETER, {"code": [*args, *kwargs.values()][0]}))).running():
        ran = wrapped(*args, **kwargs)
        call.returned({"printed": getattr(ran, "logs", ""), "value": getattr(ran, "output", ran)})
    return ran


def _generate(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
    call = FrameworkModelCall(lambda: _request(model, args, kwargs))
    with call.inside():
        reply = wrapped(*args, **kwargs)
    call.answered(lambda: _answer(reply))
    return reply


def _generate_stream(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    call, deltas = FrameworkModelCall(lambda: _request(model, args, kwargs)), []
    for delta in stepped(lambda: wrapped(*args, **kwargs), call.inside):
        call.check()
        deltas.append(delta)
        yield delta
    call.answered(lambda: _answer(import_module("smolagents.models").agglomerate_stream_deltas(deltas)))


def _request(model: Any, args: Any, kwargs: Any) -> Request:
    sent = args[0] if args else kwargs["messages"]
    return Request(str(getattr(model, "model_id", "") or ""), [_message(message) for message in sent])


def _answer(reply: Any) -> Answer:
    usage = reply.token_usage
    return Answer(_message(reply), usage and usage.input_tokens, usage and usage.output_tokens)


def _message(message: Any) -> messages.Message:
    fields = message if isinstance(message, dict) else vars(message)
    role, content = str(getattr(fields["role"], "value", fields["role"])), fields.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    calls = [_call(call, call.id) for call in fields.get("tool_calls") or ()]
    return messages.Message(_ROLES.get(role, role), text, calls)


def _call(call: Any, call_id: str) -> messages.ToolCall:
    return messages.ToolCall(call_id, call.function.name, call.function.arguments)
