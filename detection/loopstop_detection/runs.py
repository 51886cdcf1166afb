"""Where one run ends and the next begins."""

from loopstop_detection.text import digest


class Prompts:
    """A new prompt starts a run, and so does the same one after a pause. A harness's nudge does not."""

    def __init__(self, pause_seconds: float) -> None:
        self._pause_ns = pause_seconds * 1e9
        self._last: int | None = None

    def starts_run(self, prompt: str, idle_ns: int) -> bool:
        last, self._last = self._last, digest(prompt)
        return last != self._last or idle_ns >= self._pause_ns
