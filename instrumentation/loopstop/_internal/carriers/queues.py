"""A thread that takes other people's jobs from a queue is a worker, and leaves its starter's session."""

from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

from loopstop._internal.belonging import Belonging, leave_lapsed_loan

# On a queue: the one session that has put things in it, or else "".
_FILLED_BY = "_loopstop_filled_by"


def install(module: ModuleType) -> None:
    # Not LifoQueue, which holds connections and the like.
    wrap_function_wrapper(module.Queue, "_put", _put)
    wrap_function_wrapper(module.Queue, "_get", _get)
    wrap_function_wrapper(module.PriorityQueue, "_put", _put)
    wrap_function_wrapper(module.PriorityQueue, "_get", _get)


def _put(wrapped: Any, queue: Any, args: Any, kwargs: Any) -> Any:
    if vars(queue).get(_FILLED_BY) != "":
        scope = Belonging.here().scope
        session_id = scope.session_id if scope else ""
        if vars(queue).setdefault(_FILLED_BY, session_id) != session_id:
            vars(queue)[_FILLED_BY] = ""
    return wrapped(*args, **kwargs)


def _get(wrapped: Any, queue: Any, args: Any, kwargs: Any) -> Any:
    here = Belonging.here()
    if here.loan and here.is_borrowed():
        is_lenders = vars(queue).get(_FILLED_BY) == here.loan.scope.session_id
        leave_lapsed_loan(at_once=not (is_lenders and here.loan.lender_is_at_work()))
    return wrapped(*args, **kwargs)
