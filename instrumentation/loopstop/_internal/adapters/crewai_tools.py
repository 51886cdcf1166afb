"""CrewAI's tool calls, native or in text. The hooks are above its cache, so a cached answer counts too."""

from typing import Any

from loopstop._internal.adapters import argument, crewai_models, wrap_on_import
from loopstop._internal.content import as_text
from loopstop._internal.errors import shielded
from loopstop._internal.tool_call import ToolCall, ToolUse


def install() -> None:
    wrap_on_import(
        "crewai.agents.agent_executor", {"AgentExecutor._execute_single_native_tool_call": _native_tool}
    )
    wrap_on_import("crewai.agents.step_executor", {"execute_single_native_tool_call": _native_tool})
    # Each of these has imported the function by name.
    for module in ("agents.agent_executor", "agents.step_executor", "lite_agent"):
        wrap_on_import(f"crewai.{module}", {"execute_tool_and_check_finality": _text_tool})


def _native_tool(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def describe() -> ToolUse | None:
        asked = crewai_models.read_call(argument(args, kwargs, 0, "tool_call"))
        return ToolUse(asked.name, asked.arguments, asked.id) if asked else None

    call = ToolCall(describe)
    with call.running():
        outcome = wrapped(*args, **kwargs)
        with shielded("noting a tool's result"):
            fields = outcome if isinstance(outcome, dict) else vars(outcome)
            call.returned(fields["result"], failed=bool(fields.get("tool_failure")))
        return outcome


def _text_tool(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def describe() -> ToolUse:
        asked = crewai_models.read_action(argument(args, kwargs, 0, "agent_action"))
        return ToolUse(asked.name, asked.arguments)

    call = ToolCall(describe)
    with call.running():
        outcome = wrapped(*args, **kwargs)
        with shielded("noting a tool's result"):
            # Every third result has a reminder of the format added to it, and the raw one has not.
            raw = outcome.raw_result
            call.returned(raw if as_text(raw) is not None else str(raw))
        return outcome
