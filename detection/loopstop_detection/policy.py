"""The thresholds and actions that turn steps into findings."""

import difflib
import tomllib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from loopstop_detection.text import digest, printable

Response = Literal["off", "warn", "kill"]


class PolicyError(ValueError):
    """A policy that cannot be used. The message says why."""


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Repeat(_Section):
    action: Response = "kill"
    times: int = Field(5, ge=2)


class Delegation(_Section):
    action: Response = "kill"
    laps: int = Field(3, ge=2)
    handoffs: int = Field(5, ge=2)


class TokenGrowth(_Section):
    action: Response = "warn"
    calls: int = Field(30, ge=2)
    tokens_per_call: int = Field(200, ge=1)
    total_tokens: int = Field(750_000, ge=0)


class Detectors(_Section):
    repeat: Repeat = Repeat()
    delegation: Delegation = Delegation()
    token_growth: TokenGrowth = TokenGrowth()


class Pacing(_Section):
    seconds: float = Field(10, gt=0)
    allowance_seconds: float = Field(3600, ge=0)


class Tool(_Section):
    polls: bool = False


class Policy(_Section):
    mode: Literal["enforce", "observe"] = "enforce"
    pacing: Pacing = Pacing()
    detectors: Detectors = Detectors()
    tools: dict[str, Tool] = {}

    @cached_property
    def hash(self) -> str:
        """Names the rules. The mode is left out, since it changes no finding."""
        return f"{digest(self.model_dump_json(exclude={'mode'})):016x}"


PRESETS: Mapping[str, Policy] = {"default": Policy()}


def parse_policy(content: bytes) -> Policy:
    try:
        utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        return Policy.model_validate(tomllib.loads(content.decode("utf-16" if utf16 else "utf-8-sig")))
    except UnicodeDecodeError as error:
        raise PolicyError(f"it is not UTF-8 text (byte {error.start})") from None
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"it is not valid TOML: {error}") from None
    except ValidationError as error:
        raise PolicyError("; ".join(map(_explain, error.errors()))) from None


def _explain(error: Mapping[str, Any]) -> str:
    path = [str(part) for part in error["loc"]]
    key = printable(".".join(path))
    if error["type"] != "extra_forbidden":
        return f"{key}: {error['msg']}"
    section: Any = Policy
    for part in path[:-1]:
        section = get_args(section)[1] if get_args(section) else section.model_fields[part].annotation
    (nearest,) = difflib.get_close_matches(path[-1], list(section.model_fields), n=1, cutoff=0)
    return f"unknown key {key} (the nearest is {nearest})"
