"""Whom an order is for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from loopstop_detection.text import digest

Name = Annotated[str, StringConstraints(min_length=1)]
# Any constraint makes pydantic refuse a lone surrogate, which SQLite cannot store.
Text = Annotated[str, StringConstraints(min_length=0)]

_SERVICE = "service.name"
_ATTRIBUTES = 32


@dataclass(slots=True, frozen=True)
class Subject:
    """Work that asks whether it may go on. What is not known is empty."""

    session: str = ""
    run: str = ""
    agent_path: tuple[str, ...] = ()
    service: str = ""
    user: str = ""
    resource: Mapping[str, Any] = field(default_factory=dict)
    # The `signet` of each process that this work was handed down from.
    callers: tuple[str, ...] = ()
    # The name of the agent's token that its process holds.
    token: str = ""

    @property
    def agent(self) -> str:
        return self.agent_path[-1] if self.agent_path else ""


class Match(BaseModel):
    """Every field that is given must fit. It also fits the work that was started by work that it fits."""

    # A field that is misspelled, or that this version does not know, must never widen an order.
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    session: Name | None = None
    agent: Name | None = None
    service: Name | None = None
    user: Name | None = None
    resource: Annotated[dict[Name, Text], Field(min_length=1)] | None = Field(
        None, description="Attributes of the OpenTelemetry resource, such as `service.version`."
    )
    all: bool = False

    @model_validator(mode="after")
    def _says_whom(self) -> Self:
        narrowed = any((self.session, self.agent, self.service, self.user, self.resource))
        if not narrowed and not self.all:
            raise ValueError(
                "the match is empty: give session, agent, service, user or resource, or all: true"
            )
        if narrowed and self.all:
            raise ValueError("all: true cannot be combined with session, agent, service, user or resource")
        return self

    def fits(self, subject: Subject) -> bool:
        return (
            self.session in (None, subject.session)
            and self.user in (None, subject.user)
            and (self.agent is None or self.agent in subject.agent_path)
            and (self.fits_process(subject) or any(map(self._fits_caller, subject.callers)))
        )

    def fits_process(self, subject: Subject) -> bool:
        return self.service in (None, subject.service) and all(
            key in subject.resource and as_word(subject.resource[key]) == value
            for key, value in (self.resource or {}).items()
        )

    def _fits_caller(self, caller: str) -> bool:
        wanted = [*(self.resource or {}).items(), *([(_SERVICE, self.service)] if self.service else [])]
        return {_mark(key, value) for key, value in wanted} <= set(caller.split("."))

    def __str__(self) -> str:
        named = self.model_dump(exclude_defaults=True, exclude={"resource", "all"})
        parts = [f"{key} {value}" for key, value in named.items()]
        parts += [f"{key}={value}" for key, value in (self.resource or {}).items()]
        return ", ".join(parts) or "everything"


def signet(resource: Mapping[str, Any]) -> str:
    """A resource in few characters: enough to tell whether a match fits it, and small enough for a header."""
    keys = sorted(resource, key=lambda key: (key != _SERVICE, key.startswith("telemetry."), key))
    return ".".join(_mark(key, as_word(resource[key])) for key in keys[:_ATTRIBUTES])


def as_word(value: object) -> str:
    """An attribute's value as a person would type it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _mark(key: str, value: str) -> str:
    return f"{digest(key, value):016x}"[:10]
