"""What the library's guards did around a step, as its span tells it. All are numbers, and none is content."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

from pydantic import BaseModel, Field

from loopstop_detection.span import Attributes

WAITED = "loopstop.rate_limit.waited_seconds"
RETRY_AFTER = "loopstop.rate_limit.retry_after_seconds"
PROPOSED = "loopstop.budget.proposed_calls"
PROGRESS = "loopstop.progress"
SANITISED = "loopstop.sanitised"
WARNED = "loopstop.warned"
# In the order of the fields of `Guarded`.
KEYS = (WAITED, RETRY_AFTER, PROPOSED, PROGRESS, SANITISED, WARNED)

_LARGEST = 2**40


@dataclass(slots=True, frozen=True)
class Guarded:
    # How long a rate limit held this call before it ran, or how long it told the caller to stay away.
    waited: float = 0
    retry_after: float = 0
    # The call has not run yet, and makes this many with those that are still under way.
    proposed: float = 0
    # What the agent reported that it has gained, from 0 to 1.
    progress: float | None = None
    # How many phrases were taken out of tool output, and whether the request carried a warning.
    sanitised: float = 0
    warned: float = 0


UNGUARDED = Guarded()
_FIELDS = tuple(field.name for field in fields(Guarded))


def read_guarded(attributes: Attributes) -> Guarded:
    if attributes.keys().isdisjoint(KEYS):
        return UNGUARDED
    given = {field: attributes.get(key) for field, key in zip(_FIELDS, KEYS, strict=True)}
    numbers = {
        field: value
        for field, value in given.items()
        if isinstance(value, int | float) and 0 <= value < _LARGEST
    }
    return Guarded(**numbers) if numbers else UNGUARDED


class Interventions(BaseModel):
    """What the guards did in a session, short of stopping it."""

    phrases_removed: int = Field(0, description="From tool output, by the sanitiser.")
    warnings: int = Field(0, description="Requests that carried a warning to the model.")
    calls_delayed: int = Field(0, description="Tool calls that waited for a rate limit.")
    calls_refused: int = Field(0, description="By a rate limit. They are not among `tool_calls`.")

    @classmethod
    def among(cls, steps: Iterable[Guarded]) -> "Interventions":
        guarded = [one for one in steps if one is not UNGUARDED]
        return cls(
            phrases_removed=math.floor(sum(one.sanitised for one in guarded)),
            warnings=sum(one.warned > 0 for one in guarded),
            calls_delayed=sum(one.waited > 0 for one in guarded),
            calls_refused=sum(one.retry_after > 0 for one in guarded),
        )
