"""What `loopstop run` sets up in the command's Python, before the command's first line."""

import logging
import sys
import threading
from types import TracebackType

from loopstop._internal import lifecycle
from loopstop._internal.errors import kill_within, logger

EXIT_KILLED = 3


class _Teller(logging.Handler):
    """Writes to the terminal whatever the host does with logging, and remembers its last words."""

    last = ""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.last = record.getMessage()
            print(self.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def start() -> None:
    if lifecycle.is_disabled():
        return
    teller = _Teller()
    logger.addHandler(teller)
    logger.setLevel(logging.WARNING)
    logger.propagate = False
    previous_hook, previous_thread_hook = sys.excepthook, threading.excepthook

    def end_quietly(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        killed = kill_within(error)
        if killed is None or hasattr(sys, "ps1") or sys.flags.inspect:
            previous_hook(kind, error, traceback)
            return
        if teller.last != str(killed):
            print(killed, file=sys.stderr)
        sys.exit(EXIT_KILLED)

    def end_thread_quietly(failure: threading.ExceptHookArgs) -> None:
        if not kill_within(failure.exc_value):
            previous_thread_hook(failure)

    sys.excepthook, threading.excepthook = end_quietly, end_thread_quietly
    lifecycle.own_process()
