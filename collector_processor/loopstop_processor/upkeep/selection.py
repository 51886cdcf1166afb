"""Finding what is stored of a user or a session."""

from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from loopstop_processor.history.tallies import tallies
from loopstop_processor.store.reader import Reader

_SHOWN = 20
_SESSIONS_AT_ONCE = 1000
# The table of sessions is a moment behind, but may outlast the spans that named the user.
_OF_USER = """
    SELECT DISTINCT session_id FROM spans WHERE user = {user:String}
    UNION DISTINCT SELECT session_id FROM sessions WHERE has(users, {user:String})
"""

Name = Annotated[str, Field(min_length=1, max_length=10_000)]


class Whose(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={
            "oneOf": [
                {"required": [key], "properties": {key: {"type": "string"}}} for key in ("session", "user")
            ]
        },
    )

    session: Name | None = Field(default=None, description="Its id, or the id of one of its traces.")
    user: Name | None = Field(default=None, description="Every session with a span of this user, whole.")

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if (self.session is None) == (self.user is None):
            raise ValueError("give either a session or a user")
        return self

    def __str__(self) -> str:
        return f"session {self.session}" if self.user is None else f"user {self.user}"


class Extent(BaseModel):
    sessions: int
    spans: int
    findings: int
    some_sessions: list[str] = Field(description=f"The ids of the latest {_SHOWN}.")
    other_users: list[str] = Field(description=f"Who else has spans in these sessions, up to {_SHOWN}.")


@dataclass(frozen=True)
class Selection:
    # The sessions' ids, and all their aliases.
    names: list[str]
    last_received_ms: int
    extent: Extent


def select(reader: Reader, whose: Whose) -> Selection:
    if whose.session is None:
        asked = [name for (name,) in reader.query(_OF_USER, {"user": whose.user})]
    else:
        asked = [whose.session]
    ids = sorted(set(reader.resolve(asked).values()))
    found = [
        tally
        for start in range(0, len(ids), _SESSIONS_AT_ONCE)
        for tally in tallies(reader, ids[start : start + _SESSIONS_AT_ONCE])
    ]
    found.sort(key=lambda tally: -tally.last_received_ms)
    extent = Extent(
        sessions=len(found),
        spans=sum(tally.spans for tally in found),
        findings=sum(len(tally.findings) for tally in found),
        some_sessions=[tally.session_id for tally in found[:_SHOWN]],
        other_users=sorted({user for tally in found for user in tally.users if user != whose.user})[:_SHOWN],
    )
    return Selection(list(reader.with_aliases(ids)), found[0].last_received_ms if found else 0, extent)
