"""CrewAI's crews, flows, agents and tools. Its models are in crewai_models.py."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from loopstop._internal.adapters import argument, crewai_models, wrap_on_import
from loopstop._internal.agent_run import Describe, Entry, Wrapper, async_entry_point, entry_point
from loopstop._internal.content import as_text
from loopstop._internal.conversations import current_scope, within
from loopstop._internal.errors import Unwind, kill_within, shielded
from loopstop._internal.tool_call import ToolCall, ToolUse


def install() -> None:
    wrap_on_import("crewai.crew", {"Crew.kickoff": _entry(_crew), "Crew.akickoff": _async_entry(_crew)})
    wrap_on_import("crewai.task", {"Task._execute_core": _task})
    wrap_on_import(
        "crewai.flow.flow",
        {"Flow.kickoff_async": _async_entry(_flow), "Flow.resume_async": _async_entry(_resumed_flow)},
    )
    wrap_on_import(
        "crewai.agent.core",
        {
            "Agent.execute_task": _entry(_agent_on_task),
            "Agent.aexecute_task": _async_entry(_agent_on_task),
            "Agent.kickoff": _entry(lambda *call: None if _in_event_loop() else _agent(*call)),
            "Agent.kickoff_async": _async_entry(_agent),
        },
    )
    wrap_on_import("crewai.lite_agent", {"LiteAgent.kickoff": _entry(_agent)})

    wrap_on_import(
        "crewai.agents.agent_executor", {"AgentExecutor._execute_single_native_tool_call": _native_tool}
    )
    wrap_on_import("crewai.agents.step_executor", {"execute_single_native_tool_call": _native_tool})
    # Each of these has imported the function by name.
    for module in ("agents.agent_executor", "agents.step_executor", "lite_agent"):
        wrap_on_import(f"crewai.{module}", {"execute_tool_and_check_finality": _text_tool})
    for module, kind in (("crew", "chunk"), ("flow.runtime", "frame")):
        wrap_on_import(
            f"crewai.{module}",
            {f"create_{kind}_generator": _later, f"create_async_{kind}_generator": _async_later},
        )
    crewai_models.install()


def _crew(crew: Any, args: Any, kwargs: Any) -> Entry | None:
    if crew.stream:
        return None  # Reading the stream calls this again.
    # The inputs of the last kickoff are still filled in.
    tasks = [task._original_description or task.description for task in crew.tasks]
    return Entry(crew, crew.name, [tasks, argument(args, kwargs, 0, "inputs") or None], is_team=True)


def _flow(flow: Any, args: Any, kwargs: Any) -> Entry | None:
    # An agent's own loop and its memory are flows too.
    if flow.stream or type(flow).__module__.startswith(("crewai.agents.", "crewai.memory.")):
        return None
    name, inputs = flow.name or type(flow).__name__, argument(args, kwargs, 0, "inputs") or {}
    prompt = getattr(flow, "_pending_user_message", None) or [name, inputs]
    return Entry(flow, name, prompt, inputs.get("id"), is_team=True)


def _resumed_flow(flow: Any, args: Any, kwargs: Any) -> Entry:
    name = flow.name or type(flow).__name__
    return Entry(flow, name, argument(args, kwargs, 0, "feedback") or None, flow.flow_id, is_team=True)


def _agent_on_task(agent: Any, args: Any, kwargs: Any) -> Entry:
    prompt = [argument(args, kwargs, 0, "task").description, argument(args, kwargs, 1, "context")]
    return _at_work(agent, prompt)


def _agent(agent: Any, args: Any, kwargs: Any) -> Entry:
    return _at_work(agent, argument(args, kwargs, 0, "messages"))


def _at_work(agent: Any, prompt: object) -> Entry:
    calls = crewai_models.read_text_calls
    return Entry(agent, agent.role.strip(), prompt, one_conversation=True, calls_in_text=calls)


def _in_event_loop() -> bool:
    """There, `Agent.kickoff` only returns the coroutine of `kickoff_async`."""
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


@contextmanager
def _closing_events() -> Iterator[None]:
    """An Unwind passes the handlers that close CrewAI's open events, whose stack would grow and overflow."""
    stack = None
    with shielded("reading CrewAI's events"):
        stack = import_module("crewai.events.event_context")._event_id_stack
        before = stack.get()
    try:
        yield
    except BaseException as error:
        if stack and kill_within(error):
            stack.set(before)
        raise


def _entry(describe: Describe) -> Wrapper:
    return _closing_events()(entry_point(describe))


def _async_entry(describe: Describe) -> Wrapper:
    enter = async_entry_point(describe)

    async def wrapper(*call: Any) -> Any:
        with _closing_events():
            return await enter(*call)

    return wrapper


def _task(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """On a thread of its own, only an ordinary exception reaches the future that the crew waits for."""
    try:
        with _closing_events():
            return wrapped(*args, **kwargs)
    except Unwind as unwind:
        raise unwind.killed from None


def _later(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """A stream's work begins when it is read, which may be after the block that made it has ended."""
    if len(args) != 3 or (made_in := current_scope.get()) is None:
        return wrapped(*args, **kwargs)
    state, work, holder = args
    return wrapped(state, within(made_in)(work), holder, **kwargs)


def _async_later(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if len(args) != 3 or (made_in := current_scope.get()) is None:
        return wrapped(*args, **kwargs)
    state, work, holder = args

    async def work_there() -> Any:
        with within(made_in):
            return await work()

    return wrapped(state, work_there, holder, **kwargs)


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
