"""`multiprocessing`: a process starts in its starter's session, and a pool's job runs in its submitter's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

from loopstop._internal import lifecycle
from loopstop._internal.belonging import INHERITED, Belonging, Loan
from loopstop._internal.carriers import lenders
from loopstop._internal.carriers.children import headers_for_child, sign_for_child
from loopstop._internal.carriers.parcel import Parcel
from loopstop._internal.carriers.threads import run_job
from loopstop._internal.errors import Unwind, shielded


def install(module: ModuleType) -> None:
    wrap_function_wrapper(module.BaseProcess, "start", _start)


def install_pool(module: ModuleType) -> None:
    wrap_function_wrapper(module.Pool, "__init__", _as_nobody)
    for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
        wrap_function_wrapper(module.Pool, method, partial(_submit, module.ThreadPool))


def install_executor(module: ModuleType) -> None:
    wrap_function_wrapper(module.ProcessPoolExecutor, "submit", partial(_submit, ()))


@dataclass
class _Run:
    """Stands in for a process's `run`. Where the process is spawned, it is pickled along with it."""

    process: Any
    headers: Mapping[str, str]
    lender: lenders.Sign

    def __call__(self) -> None:
        del self.process.run
        parcel = Parcel(self.headers)
        (Belonging(parcel, loan=Loan(parcel, self.lender)) if parcel.session_id else Belonging()).enter()
        try:
            self.process.run()
        except Unwind:
            raise SystemExit(1) from None
        finally:
            # It leaves by `os._exit`, which skips `atexit`.
            lenders.clear_away()


def _start(wrapped: Any, process: Any, args: Any, kwargs: Any) -> Any:
    is_wanted = any(Belonging.here()) or INHERITED
    if not is_wanted or "run" in vars(process) or lifecycle.is_disabled():
        return wrapped(*args, **kwargs)
    with shielded("adding a session to a child process"):
        headers = headers_for_child()
        process.run = _Run(process, headers, sign_for_child() if headers else lenders.Sign())
    try:
        return wrapped(*args, **kwargs)
    finally:
        vars(process).pop("run", None)


def _as_nobody(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with Belonging().entered():
        return wrapped(*args, **kwargs)


def _submit(of_threads: type | tuple[()], wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    if lifecycle.is_disabled():
        return wrapped(*args, **kwargs)
    with shielded("adding a session to a job"):
        if args:
            args = (_carried(args[0], isinstance(pool, of_threads)), *args[1:])
        elif "func" in kwargs:
            kwargs = {**kwargs, "func": _carried(kwargs["func"], isinstance(pool, of_threads))}
    # An executor starts its workers now.
    return _as_nobody(wrapped, pool, args, kwargs)


def _carried(job: Callable[..., Any], stays_here: bool) -> Callable[..., Any]:
    if stays_here:
        return partial(run_job, Belonging.here(), job)
    headers = headers_for_child()
    return partial(_run_sent_job, headers, job) if headers else job


def _run_sent_job(headers: Mapping[str, str], job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    parcel = Parcel(headers)
    return run_job(Belonging(parcel if parcel.session_id else None), job, *args, **kwargs)
