"""Where one run ends and the next begins."""

import re

from loopstop_detection.text import digest, is_placeholder

_SHORT_ASIDE = 200
_NUMBER = re.compile(r"\b\d+\b")


class Prompts:
    """A new prompt starts a run, and so does the same one after a pause. A harness's nudge does not."""

    def __init__(self, pause_seconds: float) -> None:
        self.pause_ns = pause_seconds * 1e9
        self._last: int | None = None
        self._last_aside: int | None = None

    def starts_run(self, prompt: str, idle_ns: int, aside: bool = False) -> bool:
        """An aside comes along with tool results. It is a harness's reminder unless it keeps changing."""
        if is_placeholder(prompt):
            return True
        if aside:
            words = _NUMBER.sub("", prompt) if len(prompt) < _SHORT_ASIDE else prompt
            last, self._last_aside = self._last_aside, digest(words)
            return last not in (None, self._last_aside)
        last, self._last, self._last_aside = self._last, digest(prompt), None
        return last != self._last or idle_ns >= self.pause_ns
