"""A finished span, free of any SDK or wire format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Attributes = Mapping[str, Any]
# Its name and its attributes.
Event = tuple[str, Attributes]


@dataclass(slots=True)
class Span:
    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    attributes: Attributes
    resource: Attributes
    scope: str = ""
    error: bool = False
    events: Sequence[Event] = ()
    # Whether the sender's limit on attributes dropped some.
    cut_short: bool = False
