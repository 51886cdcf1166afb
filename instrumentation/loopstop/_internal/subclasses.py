"""Wrapping a method of an interface in every class that implements it, now or later."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from wrapt import wrap_function_wrapper

from loopstop._internal.errors import shielded


def wrap_in_subclasses(base: type, wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """`wrappers` are wrapt's, by method. One that overrides and calls `super()` passes through twice."""

    def wrap(cls: type) -> None:
        with shielded("adapting a model"):
            for name, wrapper in wrappers.items():
                owner = next((one for one in cls.__mro__ if name in vars(one)), base)
                # A mixin that supplies the method is no subclass, and is wrapped where it is mixed in.
                if owner is not base and (owner is cls or not issubclass(owner, base)):
                    method = vars(owner)[name]
                    if inspect.isfunction(method) and getattr(method, "_self_wrapper", None) is not wrapper:
                        wrap_function_wrapper(cls, name, wrapper)

    own = vars(base).get("__init_subclass__")

    def on_subclass(cls: Any, /, **options: Any) -> None:
        (own.__get__(None, cls) if own else super(base, cls).__init_subclass__)(**options)  # type: ignore[arg-type]
        wrap(cls)

    base.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment]
    found: list[type] = base.__subclasses__()
    for cls in found:
        below: list[type] = cls.__subclasses__()
        found += [one for one in below if one not in found]
        wrap(cls)
