"""A policy: rules, their overrides by service, agent and tool, and prices."""

import difflib
import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, get_args

from pydantic import Field, ValidationError, model_validator

from loopstop_detection.presets import CHANGES
from loopstop_detection.rules import Price, Rules, SessionBudgets
from loopstop_detection.text import canonical, digest, printable

OVERRIDES = ("services", "agents", "tools")
_FAULTS_SHOWN = 10


class PolicyError(ValueError):
    """A policy that cannot be used. The message says why."""


@dataclass(slots=True, frozen=True)
class LowestLimits:
    """The lowest that any rules of a policy allow. `calls` is of model calls or of tool calls."""

    calls: float
    same_tool: float
    retries: float
    depth: float


class Policy(Rules):
    prices: dict[str, Price] = Field(default_factory=dict)
    services: dict[str, Rules] = Field(default_factory=dict)
    agents: dict[str, Rules] = Field(default_factory=dict)
    tools: dict[str, Rules] = Field(default_factory=dict)

    def rules(self, service: str = "", agent: str = "", tool: str = "") -> Rules:
        """The rules for one step. A tool's override beats an agent's, which beats a service's."""
        if not self._has_overrides:
            return self
        found = (self.services.get(service), self.agents.get(agent), self.tools.get(tool))
        if not any(found):
            return self
        key = (service if found[0] else None, agent if found[1] else None, tool if found[2] else None)
        if key not in self._resolved:
            merged = self.model_dump(include=set(Rules.model_fields))
            for override in filter(None, found):
                merged = _merged(merged, override.model_dump(exclude_unset=True))
            self._resolved[key] = Rules.model_validate(merged)
        return self._resolved[key]

    def ledger(self, agent: str, tool: str) -> str:
        """Whose budgets a step counts against: a tool or an agent that was given its own, or else ""."""
        if not self._has_overrides:
            return ""
        for name, override in (
            (f"tool {tool}", self.tools.get(tool)),
            (f"agent {agent}", self.agents.get(agent)),
        ):
            if override and override.budgets.run.model_fields_set & SessionBudgets.model_fields.keys():
                return name
        return ""

    @model_validator(mode="after")
    def _budgets_fit_their_owners(self) -> Self:
        for kind in ("agents", "tools"):
            for name, override in getattr(self, kind).items():
                for table in sorted(override.budgets.model_fields_set & {"session", "user", "service"}):
                    raise ValueError(
                        f"{kind}.{printable(name)}.budgets.{table} can be set only for a service"
                    )
        for name, override in self.tools.items():
            for key in sorted(override.budgets.run.model_fields_set - {"tool_calls", "same_tool", "retries"}):
                raise ValueError(
                    f"tools.{printable(name)}.budgets.run.{key} is not a budget that a tool can have"
                )
        return self

    def as_table(self) -> dict[str, Any]:
        """The whole policy, in the form of a file that gives it back."""
        table = self.model_dump(include=set(Rules.model_fields))
        table["prices"] = {model: price.model_dump(exclude_none=True) for model, price in self.prices.items()}
        for kind in OVERRIDES:
            table[kind] = {
                name: one.model_dump(exclude_unset=True) for name, one in getattr(self, kind).items()
            }
        return {key: value for key, value in table.items() if value != {}}

    @cached_property
    def hash(self) -> str:
        return f"{digest(str(canonical(self.as_table()))):016x}"

    @cached_property
    def detectors_in_use(self) -> frozenset[str]:
        """Those that are on for at least some step."""
        overrides = [one for kind in OVERRIDES for one in getattr(self, kind).values()]
        tables = [self.model_dump(), *(one.model_dump(exclude_unset=True) for one in overrides)]
        sections = [section for table in tables for section in table.get("detectors", {}).items()]
        return frozenset(name for name, section in sections if section.get("action", "off") != "off")

    @cached_property
    def guards_in_use(self) -> frozenset[str]:
        """The switches under `guards` that are on for at least some step."""
        return frozenset(name for rules in self._every() for name, value in rules.guards if value is True)

    @cached_property
    def lowest_limits(self) -> LowestLimits:
        tables = [table for rules in self._every() for table in (rules.budgets.run, rules.budgets.session)]

        def lowest(*keys: str) -> float:
            limits = (getattr(table, key, None) for table in tables for key in keys)
            return min((limit for limit in limits if limit is not None), default=math.inf)

        return LowestLimits(
            lowest("steps", "tool_calls"), lowest("same_tool"), lowest("retries"), lowest("depth")
        )

    @cached_property
    def has_session_budgets(self) -> bool:
        return any(limit is not None for rules in self._every() for _, limit in rules.budgets.session)

    def _every(self) -> list[Rules]:
        return [self, *(one for kind in OVERRIDES for one in getattr(self, kind).values())]

    @cached_property
    def _has_overrides(self) -> bool:
        return bool(self.services or self.agents or self.tools)

    @cached_property
    def _resolved(self) -> dict[tuple[str | None, ...], Rules]:
        return {}


PRESETS: Mapping[str, Policy] = {name: Policy.model_validate(changes) for name, changes in CHANGES.items()}


def as_text(content: bytes) -> str:
    try:
        return content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise PolicyError(f"it is not UTF-8 text (byte {error.start})") from None


def parse_policy(content: bytes) -> Policy:
    try:
        table = tomllib.loads(as_text(content))
        preset = table.pop("extends", "default")
        if not isinstance(preset, str) or preset not in CHANGES:
            raise PolicyError(f"extends: {printable(str(preset))} is no preset ({', '.join(CHANGES)})")
        return Policy.model_validate(_merged(CHANGES[preset], table))
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"it is not valid TOML: {error}") from None
    except RecursionError:
        raise PolicyError("it is nested too deeply") from None
    except ValidationError as error:
        raise PolicyError("; ".join(map(_explain, error.errors()[:_FAULTS_SHOWN]))) from None
    except PolicyError:
        raise
    except ValueError:
        # Python reads no integer of more than some thousand digits.
        raise PolicyError("it has a number that is too long") from None


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged


def _explain(error: Mapping[str, Any]) -> str:
    path = [str(part) for part in error["loc"]]
    key = printable(".".join(path))
    if error["type"] in ("model_type", "dict_type"):
        return f"{key} must be a table, as in [{key}]"
    if not path:
        return str(error["msg"]).removeprefix("Value error, ")
    if error["type"] != "extra_forbidden":
        is_limit = "budgets" in path and error["type"] in ("int_type", "float_type")
        return f"{key}: {error['msg'].removeprefix('Value error, ')}" + (', or "off"' if is_limit else "")
    section: Any = Policy
    for part in path[:-1]:
        section = get_args(section)[1] if get_args(section) else section.model_fields[part].annotation
    # A key may be spelled well and stand in the wrong table, so those further down are candidates too.
    ways = [*_ways(section), *(["extends"] if section is Policy else [])]
    (nearest,) = difflib.get_close_matches(path[-1], [way.split(".")[-1] for way in ways], n=1, cutoff=0)
    fitting = [nearest] if nearest in ways else sorted(way for way in ways if way.endswith(f".{nearest}"))
    return f"unknown key {key} (the nearest is {' or '.join(fitting[:4])})"


def _ways(section: Any) -> Iterator[str]:
    """The dotted way to each key in or under a section."""
    for name, field in getattr(section, "model_fields", {}).items():
        yield name
        yield from (f"{name}.{way}" for way in _ways(field.annotation))
