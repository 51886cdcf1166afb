"""Settings of the whole process, for a server that holds thousands of connections and must not pause."""

import asyncio
import gc
import resource
import sys
import time
from contextlib import suppress

from loopstop_api.crowd import CrowdSelector, Ready, Select
from loopstop_processor.right_of_way import right_of_way

# What macOS allows where its hard limit says that there is none.
_OPEN_MAX = 10_240
_SWITCH_SECONDS = 0.001
_SHARE_FOR_COLLECTING = 1 / 500
_LEAST_SECONDS_BETWEEN_COLLECTIONS = 60
# Python waits for ten before it looks at their survivors, which then takes ten times as long.
_YOUNG_COLLECTIONS = 1
_NEVER = 2**31 - 1


def raise_open_files_limit() -> None:
    """Each agent holds a few connections, and the usual soft limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, _OPEN_MAX) if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def new_event_loop() -> asyncio.AbstractEventLoop:
    """A loop that has the right of way whenever it has something to do."""
    # How long the loop waits for another thread when it wakes, before it can say so.
    sys.setswitchinterval(_SWITCH_SECONDS)
    return asyncio.SelectorEventLoop(_Selector())


class _Selector(CrowdSelector):
    def __init__(self) -> None:
        super().__init__()
        right_of_way.take()

    def wait(self, select: Select, timeout: float | None) -> Ready:
        if (ready := select(0)) or timeout == 0:
            return ready
        right_of_way.leave()
        try:
            return select(timeout)
        finally:
            right_of_way.take()

    def close(self) -> None:
        super().close()
        right_of_way.leave()


async def collect_garbage_rarely() -> None:
    """A full collection stops every thread, for longer with each live session, and finds little.

    Python's own rule would run one every few seconds under load. Young objects are still collected.
    """
    gc.freeze()
    gc.set_threshold(gc.get_threshold()[0], _YOUNG_COLLECTIONS, _NEVER)
    seconds = 0.0
    while True:
        await asyncio.sleep(max(_LEAST_SECONDS_BETWEEN_COLLECTIONS, seconds / _SHARE_FOR_COLLECTING))
        started = time.thread_time()
        gc.collect()
        seconds = time.thread_time() - started
