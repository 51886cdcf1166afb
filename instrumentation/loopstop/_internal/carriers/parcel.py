"""A session packed for another process. Most children are no agents, so it is opened only when needed."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from loopstop._internal.carriers import baggage

if TYPE_CHECKING:
    from loopstop._internal.work import Scope

LENDER = "LOOPSTOP_LENDER"


class Parcel:
    def __init__(self, headers: Mapping[str, str], is_program: bool = False) -> None:
        """Another program is a sub-agent. A `multiprocessing` worker is more of the same agent."""
        self.headers, self.is_program = headers, is_program
        self.session_id = baggage.read(headers.get("baggage", "")).get(baggage.SESSION, "")

    @classmethod
    def inherited(cls) -> "Parcel | None":
        names = ("baggage", "traceparent", "tracestate")
        headers = {name: value for name in names if (value := os.environ.get(name.upper()))}
        parcel = cls(headers, is_program=True)
        return parcel if parcel.session_id else None

    @property
    def opened(self) -> "Scope | None":
        return vars(self).get("scope")

    def open(self) -> "Scope":
        if self.opened is None:
            # Of two threads that race here, both get the first one's.
            vars(self).setdefault("scope", self._unpacked())
        assert self.opened
        return self.opened

    def is_at_work(self) -> bool:
        return self.opened is None or self.opened.is_at_work()

    def _unpacked(self) -> "Scope":
        from loopstop._internal import lifecycle
        from loopstop._internal.carriers import headers

        runtime = lifecycle.runtime()
        scope = headers.read(runtime, self.headers)
        assert scope
        return headers.taken_up(runtime, scope) if self.is_program or not scope.agent_path else scope
