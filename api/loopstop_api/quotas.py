"""The route at which agents ask for their turn under a shared rate limit. It touches no disk."""

from typing import Annotated

from fastapi import APIRouter, Body

from loopstop_api.problems import problems
from loopstop_detection.quotas import MOST_AT_ONCE, QuotaAnswer, QuotaRequest
from loopstop_processor.quotas import Quotas

_REFUSALS = problems(
    {
        400: "The body cannot be read.",
        401: "The token is missing or wrong.",
        403: "This caller may not ask.",
        415: "The body is not JSON.",
        422: "A request makes no sense, and none was counted.",
        503: "In a cluster, the node that counts cannot be asked.",
    }
)


def routes(quotas: Quotas) -> APIRouter:
    router = APIRouter(prefix="/api/v1", tags=["agents"])

    @router.post("/quotas", responses=_REFUSALS)
    async def ask_for_turns(
        requests: Annotated[list[QuotaRequest], Body(max_length=MOST_AT_ONCE)],
    ) -> list[QuotaAnswer]:
        """Count tool calls against limits that all processes share. Each request has an answer, in order."""
        return await quotas.answer(requests)

    return router
