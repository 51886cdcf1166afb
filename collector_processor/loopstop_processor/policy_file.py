"""What `--policy` names: taken up at start, and watched from then on if it is a file."""

import logging
import os
import threading
from pathlib import Path

from loopstop_detection.policy import PRESETS, PolicyError, as_text
from loopstop_detection.text import encodable, printable
from loopstop_processor.errors import CannotStart, Unavailable
from loopstop_processor.policy_book import Given, PolicyBook
from loopstop_processor.policy_texts import MOST_BYTES, check_not_cut_off, check_not_empty, check_usable

logger = logging.getLogger("loopstop.policy")

# Reading by name each time sees through renames and swapped links, which a watch on the file would not.
_LOOK_SECONDS = 0.5
_AT_START = "the server was started with it"


class PolicyFile:
    def __init__(self, name_or_file: str, book: PolicyBook) -> None:
        """Raises CannotStart, unless this file has given a policy before: the switch must come back up."""
        self._book = book
        self._path = None if name_or_file in PRESETS else Path(name_or_file).absolute()
        self._name = encodable(str(self._path or name_or_file))
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="loopstop-policy", daemon=True)
        # Each is what the file held, or why it could not be read.
        self._seen = self._judged = self._read()
        try:
            self._take(self._seen, _AT_START)
        except PolicyError as error:
            if not (book.given and book.given.name == self._name):
                raise CannotStart(f"cannot use the policy {name_or_file}: {error}") from None
            book.refuse(self._name, str(error))
        except Unavailable as error:
            raise CannotStart(f"cannot take up the policy {name_or_file}: {error}") from None

    def watch(self) -> None:
        # A pipe can be read only once.
        if self._path and (self._path.is_file() or self._book.refused):
            self._thread.start()

    def reload(self) -> None:
        """Have the file taken as it is now, even if it looks cut off. For a signal handler."""
        self._wake.set()

    def look(self, trusted: bool = False) -> None:
        """An edit counts once two looks agree, so that the moments of a save pass unremarked."""
        before, self._seen = self._seen, self._read()
        if trusted or self._seen == before != self._judged:
            try:
                self._take(self._seen, "it was reloaded" if trusted else "it was edited", trusted)
            except PolicyError as error:
                self._book.refuse(self._name, str(error))
            self._judged = self._seen

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if self._thread.is_alive():
            # A read from a lost network mount may never return.
            self._thread.join(5)

    def _run(self) -> None:
        trouble = ""
        while True:
            if asked := self._wake.wait(_LOOK_SECONDS):
                self._wake.clear()
            if self._closed:
                return
            try:
                self.look(trusted=asked)
                trouble = ""
            except Exception as error:
                if trouble != (trouble := str(error)):
                    is_bug = not isinstance(error, Unavailable)
                    logger.error("The policy's file is not taken up: %s", printable(trouble), exc_info=is_bug)

    def _read(self) -> Given | str:
        if self._path is None:
            return Given(self._name, f'extends = "{self._name}"\n')
        try:
            with self._path.open("rb") as file:
                content, inode = file.read(MOST_BYTES + 1), os.fstat(file.fileno()).st_ino
            if len(content) > MOST_BYTES:
                return f"it is larger than {MOST_BYTES >> 10} KiB"
            return Given(self._name, as_text(content), str(inode))
        except FileNotFoundError:
            return f"it is no file and no preset ({', '.join(PRESETS)})"
        except OSError as error:
            return f"it cannot be read: {error.strerror}"
        except PolicyError as error:
            return str(error)

    def _take(self, found: Given | str, reason: str, trusted: bool = False) -> None:
        if isinstance(found, str):
            raise PolicyError(found)
        check_usable(found.text)
        before = self._book.given
        if before and before.name == found.name and before.text != found.text:
            check_not_empty(found.text)
            # A file that was moved into place had been written to its end.
            if before.inode == found.inode and not trusted:
                check_not_cut_off(found.text, before.text)
        self._book.give(found, reason)
