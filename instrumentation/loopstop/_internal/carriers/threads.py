"""A thread starts in its starter's session, and a pool's job runs in its submitter's."""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from types import MethodType, ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

from loopstop._internal import lifecycle
from loopstop._internal.belonging import INHERITED, Belonging, current_scope
from loopstop._internal.errors import Unwind, shielded


def install(module: ModuleType) -> None:
    wrap_function_wrapper(module.Thread, "start", _start)


def install_executor(module: ModuleType) -> None:
    wrap_function_wrapper(module.ThreadPoolExecutor, "submit", _submit)


def run_job(belonging: Belonging, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with belonging.entered():
        try:
            return job(*args, **kwargs)
        except Unwind as unwind:
            block = scope.block if (scope := current_scope.get()) else None
            if block and block.owner is not None and _brings_its_context(job):
                raise  # A framework is at work, and would retry an ordinary exception.
            # Whoever collects the result may be outside the block that would have caught this.
            raise unwind.killed from None


def _brings_its_context(job: Callable[..., Any]) -> bool:
    """As with `asyncio.to_thread`, such a job is a step of its submitter's, who is waiting for it."""
    function = job.func if isinstance(job, partial) else job
    return isinstance(getattr(function, "__self__", None), Context)


def _start(wrapped: Any, thread: threading.Thread, args: Any, kwargs: Any) -> Any:
    with shielded("starting a thread"):
        belonging = Belonging.here()
        if (any(belonging) or INHERITED) and thread.ident is None and not lifecycle.is_disabled():
            _lend(belonging.lent(), thread)
    return wrapped(*args, **kwargs)


def _lend(belonging: Belonging, thread: threading.Thread) -> None:
    # On the instance, since a subclass has a `run` of its own.
    run, attributes = thread.run, vars(thread)
    was_own = "run" in attributes

    def run_lent(_: threading.Thread) -> None:
        del attributes["run"]
        if was_own:
            attributes["run"] = run
        belonging.enter()
        with suppress(Unwind):
            run()

    # Sentry, for one, takes the function out of the method and passes it the thread.
    attributes["run"] = MethodType(run_lent, thread)


def _submit(wrapped: Any, executor: Any, args: Any, kwargs: Any) -> Any:
    # Jobs for another interpreter are pickled, which ours cannot be.
    if not args or lifecycle.is_disabled() or type(executor).__name__ == "InterpreterPoolExecutor":
        return wrapped(*args, **kwargs)
    job = partial(run_job, Belonging.here(), args[0])
    # A worker that starts now is nobody's.
    with Belonging().entered():
        return wrapped(job, *args[1:], **kwargs)
