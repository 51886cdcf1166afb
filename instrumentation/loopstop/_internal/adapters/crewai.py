"""CrewAI's crews, flows and agents. Its tools and its models have files of their own."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any

from loopstop._internal import laps
from loopstop._internal.adapters import argument, crewai_models, crewai_tools, wrap_on_import
from loopstop._internal.agent_run import Describe, Entry, Wrapper, async_entry_point, entry_point
from loopstop._internal.belonging import current_scope
from loopstop._internal.errors import Unwind, kill_within, shielded
from loopstop._internal.work import within


def install() -> None:
    wrap_on_import("crewai.crew", {"Crew.kickoff": _entry(_crew), "Crew.akickoff": _async_entry(_crew)})
    wrap_on_import("crewai.task", {"Task._execute_core": _task})
    wrap_on_import(
        "crewai.flow.flow",
        {
            "Flow.kickoff_async": _async_entry(_flow),
            "Flow.resume_async": _async_entry(_resumed_flow),
            "Flow._execute_method": _flow_method,
        },
    )
    wrap_on_import(
        "crewai.agent.core",
        {
            "Agent.execute_task": _entry(_agent_on_task, is_agent=True),
            "Agent.aexecute_task": _async_entry(_agent_on_task, is_agent=True),
            "Agent.kickoff": _entry(_blocking_agent, is_agent=True),
            "Agent.kickoff_async": _async_entry(_agent, is_agent=True),
        },
    )
    wrap_on_import("crewai.lite_agent", {"LiteAgent.kickoff": _entry(_agent, is_agent=True)})

    for module, kind in (("crew", "chunk"), ("flow.runtime", "frame")):
        wrap_on_import(
            f"crewai.{module}",
            {f"create_{kind}_generator": _later, f"create_async_{kind}_generator": _async_later},
        )
    crewai_tools.install()
    crewai_models.install()


def _crew(crew: Any, args: Any, kwargs: Any) -> Entry | None:
    if crew.stream:
        return None  # Reading the stream calls this again.
    # The inputs of the last kickoff are still filled in.
    tasks = [task._original_description or task.description for task in crew.tasks]
    return Entry(crew, crew.name, [tasks, argument(args, kwargs, 0, "inputs") or None], is_team=True)


def _flow(flow: Any, args: Any, kwargs: Any) -> Entry | None:
    if flow.stream or _is_internal(flow):
        return None
    name, inputs = flow.name or type(flow).__name__, argument(args, kwargs, 0, "inputs") or {}
    prompt = getattr(flow, "_pending_user_message", None) or [name, inputs]
    return Entry(flow, name, prompt, inputs.get("id"), is_team=True)


def _is_internal(flow: Any) -> bool:
    """An agent's own loop and its memory are flows too."""
    return type(flow).__module__.startswith(("crewai.agents.", "crewai.memory."))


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


def _blocking_agent(agent: Any, args: Any, kwargs: Any) -> Entry | None:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        return None  # Here it only returns the coroutine of `kickoff_async`.
    return _agent(agent, args, kwargs)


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


def _entry(describe: Describe, is_agent: bool = False) -> Wrapper:
    enter = entry_point(describe)

    def wrapper(wrapped: Any, *call: Any) -> Any:
        def on_its_lap(*args: Any, **kwargs: Any) -> Any:
            with laps.visit_if_inside("agent")():
                return wrapped(*args, **kwargs)

        with _closing_events():
            return enter(on_its_lap if is_agent else wrapped, *call)

    return wrapper


def _async_entry(describe: Describe, is_agent: bool = False) -> Wrapper:
    enter = async_entry_point(describe)

    async def wrapper(wrapped: Any, *call: Any) -> Any:
        async def on_its_lap(*args: Any, **kwargs: Any) -> Any:
            with laps.visit_if_inside("agent")():
                return await wrapped(*args, **kwargs)

        with _closing_events():
            return await enter(on_its_lap if is_agent else wrapped, *call)

    return wrapper


async def _flow_method(wrapped: Any, flow: Any, args: Any, kwargs: Any) -> Any:
    with nullcontext() if _is_internal(flow) or not args else laps.visit(str(args[0]))():
        return await wrapped(*args, **kwargs)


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
