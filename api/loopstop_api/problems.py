"""How errors look, for the OpenAPI document."""

from typing import Any

from pydantic import BaseModel

Responses = dict[int | str, dict[str, Any]]


class Problem(BaseModel):
    detail: str


def problems(meanings: dict[int, str]) -> Responses:
    return {status: {"model": Problem, "description": meaning} for status, meaning in meanings.items()}


UNKNOWN = problems({404: "There is nothing with that id."})
