"""What `loopstop run` sets up in the command's Python, before the command's first line."""

import logging
import sys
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
    teller = _Teller()
    logger.addHandler(teller)
    logger.setLevel(logging.WARNING)
    logger.propagate = False
    previous_hook = sys.excepthook

    def end_quietly(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        killed = kill_within(error)
        if killed is None or hasattr(sys, "ps1") or sys.flags.inspect:
            previous_hook(kind, error, traceback)
            return
        if teller.last != str(killed):
            print(killed, file=sys.stderr)
        sys.exit(EXIT_KILLED)

    sys.excepthook = end_quietly
    lifecycle.own_process()
