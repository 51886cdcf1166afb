"""Lets a child process see whether the work that started it is still going on.

An empty file stands for that work while it lasts. Unlike a pipe, it needs no descriptor to be passed on.
"""

import atexit
import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_MOST = 1024


@dataclass(frozen=True)
class Sign:
    """Calling it tells whether the lender is at work."""

    # The lender's process id and the file's path, with a colon between.
    name: str = ""

    def __call__(self) -> bool:
        process, _, path = self.name.partition(":")
        try:
            Path(path).stat()
            if os.name == "posix":
                # No signal is sent. A parent that was ended by force has left its file behind.
                os.kill(int(process), 0)
        except (OSError, ValueError, OverflowError):
            return False
        return True


_standing: dict[Hashable, tuple[Sign, Callable[[], bool]]] = {}
_folders: list[Path] = []


def sign_for(lender: Hashable, is_at_work: Callable[[], bool]) -> Sign:
    """Where none can be put up, the child takes the lender's work to be over."""
    if isinstance(is_at_work, Sign):
        return is_at_work
    sweep()
    if standing := _standing.get(lender):
        return standing[0]
    if not is_at_work():
        return Sign()
    import tempfile

    try:
        # In a folder, or a tool that lists the temporary files would seem to find something new each time.
        if not _folders or not _folders[-1].is_dir():
            _folders.append(Path(tempfile.mkdtemp(prefix="loopstop-")))
        descriptor, path = tempfile.mkstemp(dir=_folders[-1])
    except OSError:
        return Sign()
    os.close(descriptor)
    sign = Sign(f"{os.getpid()}:{path}")
    first, _ = _standing.setdefault(lender, (sign, is_at_work))
    if first is not sign:
        _take_down(sign)
    return first


def sweep(most: int = _MOST) -> None:
    """Called whenever a piece of work ends. Some is abandoned and never does, so the oldest go too."""
    for lender, (sign, is_at_work) in _standing.copy().items():
        if len(_standing) > most or not is_at_work():
            _standing.pop(lender, None)
            _take_down(sign)


def clear_away() -> None:
    sweep(most=0)
    for folder in _folders:
        with suppress(OSError):
            folder.rmdir()


def _take_down(sign: Sign) -> None:
    with suppress(OSError):
        Path(sign.name.partition(":")[2]).unlink()


def _forget_parent() -> None:
    _standing.clear()
    _folders.clear()


atexit.register(clear_away)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
