"""What an agent and the server say to each other about a rate limit that all processes share."""

from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints

LONGEST_NAME = 256
MOST_AT_ONCE = 1000
# A caller that waits asks again at least this often, which keeps its place in the line.
ASK_AGAIN_SECONDS = 5.0

_Name = Annotated[str, StringConstraints(max_length=LONGEST_NAME)]


class QuotaRequest(BaseModel):
    tool: _Name
    calls: int = Field(ge=1, description="The limit: so many calls within `seconds`.")
    seconds: float = Field(gt=0, allow_inf_nan=False)
    session: _Name = Field(description="Whose share the call counts against.")
    process: _Name
    waits: bool = Field(False, description="If refused, the caller takes a place in the line.")


class QuotaAnswer(BaseModel):
    retry_after: float = Field(
        ge=0, allow_inf_nan=False, description="0 if the call may run, and is counted."
    )
    processes: int = Field(ge=1, description="How many have asked for this tool lately.")
