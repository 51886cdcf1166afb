"""Resource attributes in a query string."""

from typing import Annotated

from pydantic import AfterValidator, Field


def _checked(pair: str) -> str:
    if pair.find("=") < 1:
        raise ValueError("give an attribute as KEY=VALUE")
    return pair


Pair = Annotated[str, Field(json_schema_extra={"pattern": "^[^=]+="}), AfterValidator(_checked)]
Pairs = Annotated[list[Pair], Field(description="An attribute of the resource, as `KEY=VALUE`.")]


def as_attributes(pairs: list[str]) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in pairs)
