"""One adapter for each library that agents use, installed if and when the host imports that library."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

from loopstop._internal.errors import shielded, warn_once


@dataclass(frozen=True)
class Library:
    # The module here whose `install()` adapts it, and the module of the host's whose import sets that off.
    adapter: str
    module: str
    distribution: str
    # The oldest version that the adapter is known to fit.
    since: str
    title: str
    # A module that is loaded with it, where the host may well have a package of its own by the same name.
    sign: str = ""
    is_client: bool = False


LIBRARIES = (
    Library("openai", "openai", "openai", "1.66", "the openai client", is_client=True),
    Library("anthropic", "anthropic", "anthropic", "0.51", "the anthropic client", is_client=True),
    Library("crewai", "crewai", "crewai", "1.15", "CrewAI"),
    Library("strands", "strands", "strands-agents", "1.70", "Strands Agents", sign="strands.agent.agent"),
    Library("smolagents", "smolagents", "smolagents", "1.26", "smolagents"),
    Library("langchain", "langchain_core", "langchain-core", "1.1", "LangChain"),
    Library(
        "langchain_classic", "langchain_classic", "langchain-classic", "1.0", "LangChain's AgentExecutor"
    ),
    Library("langgraph", "langgraph.pregel", "langgraph", "1.0.2", "LangGraph"),
    Library(
        "openai_agents", "agents", "openai-agents", "0.28", "the OpenAI Agents SDK", "agents.stream_events"
    ),
    Library("pydantic_ai", "pydantic_ai", "pydantic-ai-slim", "2.82", "Pydantic AI"),
)


# The hooks that found nothing to hold on to.
misfits: list[Exception] = []


def install_on_import() -> None:
    for library in LIBRARIES:
        register_post_import_hook(partial(_install, library), library.module)


def wrap_on_import(module: str, wrappers: Mapping[str, Callable[..., object]]) -> None:
    """For a library that loads its modules as they are needed. A hook that is missing costs no other."""

    def wrap(loaded: ModuleType) -> None:
        for name, wrapper in wrappers.items():
            with _adapting(module.partition(".")[0]):
                wrap_function_wrapper(loaded, name, wrapper)

    register_post_import_hook(wrap, module)


def argument(args: tuple[Any, ...], kwargs: Mapping[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def _install(library: Library, _: ModuleType) -> None:
    if library.sign and library.sign not in sys.modules:
        return
    with _adapting(library.title):
        adapt(library)


@contextmanager
def _adapting(title: str) -> Iterator[None]:
    with shielded(f"adapting {title}"):
        try:
            yield
        except (ImportError, AttributeError) as error:
            misfits.append(error)
            if os.environ.get("LOOPSTOP_RAISE_FAULTS"):
                raise
            warn_once(
                title,
                f"Loopstop cannot trace {title} in full at this version ({error}). "
                "`loopstop doctor` says more.",
            )


def adapt(library: Library) -> None:
    import_module(f"{__name__}.{library.adapter}").install()
