"""A child process starts in its starter's session, by the variables that OpenTelemetry has for that."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

from loopstop._internal import lifecycle
from loopstop._internal.belonging import Belonging, current_scope, may_pass_on
from loopstop._internal.carriers import baggage, lenders
from loopstop._internal.carriers.parcel import LENDER, Parcel
from loopstop._internal.errors import shielded

# The place of `env` among the arguments of `Popen`.
_ENV = 10


def install(module: ModuleType) -> None:
    wrap_function_wrapper(module.Popen, "__init__", _open_process)


def headers_for_child() -> Mapping[str, str]:
    here = Belonging.here()
    if isinstance(here.scope, Parcel) and not here.scope.opened:
        return here.scope.headers
    if not (here.scope or here.latest) or not may_pass_on():
        return {}
    from loopstop._internal.carriers import headers

    return headers.unasked(lifecycle.runtime())


def sign_for_child() -> lenders.Sign:
    here = Belonging.here()
    if here.loan and here.is_borrowed():
        return lenders.sign_for(here.loan, here.loan.lender_is_at_work)
    if scope := current_scope.get():
        return lenders.sign_for(scope, scope.is_at_work)
    if (conversation := here.latest) is None:
        return lenders.Sign()
    # With no block, the work is the running of the tools that the last reply asked for.
    requests = conversation.requests
    return lenders.sign_for(
        (conversation, requests),
        lambda: conversation.requests == requests and conversation.is_running_tools(),
    )


def _open_process(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with shielded("adding a session to a child process"):
        given = args[_ENV] if len(args) > _ENV else kwargs.get("env")
        if not lifecycle.is_disabled() and (environment := _environment(given)) is not None:
            if len(args) > _ENV:
                args = (*args[:_ENV], environment, *args[_ENV + 1 :])
            else:
                kwargs = {**kwargs, "env": environment}
    return wrapped(*args, **kwargs)


def _environment(given: Mapping[Any, Any] | None) -> dict[str, str] | None:
    """A copy with the session in it, or None where there is nothing to change."""
    ours, inherited = dict(headers_for_child()), os.environ.get("BAGGAGE", "")
    if not ours and baggage.SESSION not in inherited:
        return None
    try:
        variables = {
            os.fsdecode(k): os.fsdecode(v) for k, v in (os.environ if given is None else given).items()
        }
    except (TypeError, AttributeError):
        return None  # `Popen` will say what is wrong with it.
    theirs = variables.get("BAGGAGE", "")
    if baggage.SESSION in theirs:
        if theirs != inherited:
            return None  # The host put it there, from `context_headers()`.
        # That was this process's own start, and its work may have moved on since.
        variables.pop(LENDER, None)
    if ours:
        variables[LENDER] = sign_for_child().name
    carried = baggage.write(baggage.read(ours.pop("baggage", "")))
    if merged := baggage.merge(variables.pop("BAGGAGE", ""), carried):
        variables["BAGGAGE"] = merged
    if "TRACEPARENT" not in variables:
        variables |= {name.upper(): value for name, value in ours.items()}
    return variables
