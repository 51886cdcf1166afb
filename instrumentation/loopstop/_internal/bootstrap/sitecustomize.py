"""`loopstop run` puts this folder on PYTHONPATH, so the command's Python runs this file as it starts.

That Python may lack Loopstop, or be too old for it, so this file keeps to old syntax.
"""

import os
import sys

_STARTED = "LOOPSTOP_RUN_STARTED"


def _say_missing(cause: object) -> None:
    message = (
        "loopstop: {} cannot load Loopstop ({}), so it is NOT traced or guarded. Install Loopstop there.\n"
    )
    sys.stderr.write(message.format(sys.executable, cause))


class _SayIfAgent:
    """A child process may be a tool whose output a model reads. It is told only if it turns out an agent."""

    def __init__(self, cause: object) -> None:
        self.cause = cause

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "openai" and self.cause:
            _say_missing(self.cause)
            self.cause = None


def _start_loopstop() -> None:
    is_child = _STARTED in os.environ
    os.environ[_STARTED] = "1"
    try:
        from loopstop._internal import under_run

        under_run.start()
    except Exception as error:
        if is_child:
            sys.meta_path.insert(0, _SayIfAgent(error))
        else:
            _say_missing(error)


def _run_hidden_sitecustomize() -> None:
    """This file took the place of the Python's own, if it has one."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()
    finally:
        _start_loopstop()
