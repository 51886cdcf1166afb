"""Options that several commands share. Typer itself takes them only one by one."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter that is a dataclass stands for that class's fields."""
    signature = inspect.signature(command)
    groups = {
        one.name: (one.annotation, inspect.signature(one.annotation).parameters)
        for one in signature.parameters.values()
        if isinstance(one.annotation, type) and is_dataclass(one.annotation)
    }
    flat = [
        member.replace(kind=member.KEYWORD_ONLY)
        for one in signature.parameters.values()
        for member in (groups[one.name][1].values() if one.name in groups else [one])
    ]

    @wraps(command)
    def gathering(**given: Any) -> None:
        for name, (group, members) in groups.items():
            given[name] = group(**{member: given.pop(member) for member in members})
        command(**given)

    gathering.__signature__ = signature.replace(parameters=flat)  # type: ignore[attr-defined]
    gathering.__annotations__ = {one.name: one.annotation for one in flat}
    return gathering
