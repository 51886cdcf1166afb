"""Starting the runtime when it is first needed, and again after a fork.

Every Python under `loopstop run` loads this, agent or not, so all that is heavy is imported late.
"""

import atexit
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from loopstop._internal import adapters, carriers, coverage
from loopstop._internal.errors import shielded, warn_once

if TYPE_CHECKING:
    from loopstop._internal.runtime import Runtime
    from loopstop._internal.settings import Settings


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.settings: Settings | None = None
        self.runtime: Runtime | None = None
        self.before_fork: Runtime | None = None
        # True under `loopstop run`, where a kill that nothing catches is ours to turn into an exit.
        self.owned = False


_process = _Process()


def is_disabled() -> bool:
    return flag("LOOPSTOP_DISABLED")


def flag(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def own_process() -> None:
    _process.owned = True
    _install()


async def await_orders() -> None:
    """Called before a gate on an event loop, which the gate's own waits would hold up."""
    with shielded("waiting for orders"):
        if not is_disabled():
            await runtime().await_orders()


def configure(settings: "Settings") -> None:
    with _process.lock:
        if settings != _process.settings:
            _close()
            _process.settings, _process.runtime, _process.before_fork = settings, None, None
        elif _process.runtime:
            _process.runtime.runs.fresh_starts += 1
    runtime()


def runtime() -> "Runtime":
    if running := _process.runtime:
        return running
    from loopstop._internal.runtime import Runtime

    with _process.lock:
        if _process.runtime is None:
            _process.settings = _process.settings or _settings_from_environment()
            _process.runtime = Runtime(_process.settings, _process.owned, _process.before_fork)
            _flush_when_worker_ends()
            if _process.runtime.link:
                _flush_when_terminated()
        running = _process.runtime
    _install()
    return running


def settings() -> "Settings":
    """Those in use, or those that would be. Asking starts nothing."""
    return _process.settings or _settings_from_environment()


def _settings_from_environment() -> "Settings":
    from loopstop._internal.settings import Settings, read_settings
    from loopstop_detection.policy import Policy

    try:
        return read_settings()
    except ValueError as error:
        # Nobody called `init()`, so there is no good place to raise. Other rules might kill healthy work.
        warn_once("settings", f"Loopstop only observes, with no server, because {error}.")
        return Settings(Policy(), service="python", observe=True)


@cache
def _install() -> None:
    atexit.register(_close)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_parent)
    adapters.install_on_import()
    coverage.warn_on_import()
    carriers.install_on_import()


def _flush_when_terminated() -> None:
    """SIGTERM skips `atexit`, unless the host handles it."""
    # It does not end process 1. A handler waits for native code, and a pool would wait for its worker.
    if os.getpid() == 1 or _is_worker() or threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate)


def _terminate(*_: object) -> None:
    # A host's later handler may call the one that it replaced, and does not expect that to end it.
    if _leave_sigterm_alone():
        with shielded("sending the last spans"):
            _close()
        signal.raise_signal(signal.SIGTERM)


def _leave_sigterm_alone() -> bool:
    is_ours = signal.getsignal(signal.SIGTERM) is _terminate
    if is_ours:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return is_ours


def _flush_when_worker_ends() -> None:
    """A forked `multiprocessing` worker leaves by `os._exit`, which skips `atexit`."""
    if _is_worker():
        from multiprocessing import util

        util.Finalize(None, _close, exitpriority=0)


def _is_worker() -> bool:
    return "multiprocessing.util" in sys.modules and bool(sys.modules["multiprocessing"].parent_process())


def _close() -> None:
    if _process.runtime:
        _process.runtime.close()


def _forget_parent() -> None:
    # The parent's threads did not come along, and its locks may have been held.
    _process.lock = threading.RLock()
    with suppress(ValueError):
        _leave_sigterm_alone()
    _process.before_fork, _process.runtime = _process.runtime or _process.before_fork, None
    if _process.before_fork:
        _process.before_fork.leave_parent()
