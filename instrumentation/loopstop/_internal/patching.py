"""Putting wrappers on a framework, whose insides differ from version to version."""

from collections.abc import Callable, Mapping
from typing import Any

from wrapt import wrap_function_wrapper

from loopstop._internal.errors import shielded


def wrap(module: str, wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """A name that this version lacks is logged, and the rest are still wrapped."""
    for name, wrapper in wrappers.items():
        with shielded(f"adapting {module}.{name}"):
            wrap_function_wrapper(module, name, wrapper)


def argument(args: tuple[Any, ...], kwargs: Mapping[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)
