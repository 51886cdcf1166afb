"""The routes that show and change the server's policy, and how a change is made known."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Annotated, TypeVar

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import BaseModel, ConfigDict, Field

from loopstop_api.control import Words
from loopstop_api.notices import Notice
from loopstop_api.problems import UNKNOWN, problems
from loopstop_api.push import Push
from loopstop_detection.policy import PolicyError
from loopstop_detection.text import printable
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.policy_book import PolicyBook, PolicyVersion, Refusal, Source
from loopstop_processor.policy_texts import MOST_BYTES, check_not_empty, check_usable
from loopstop_processor.roster import Roster

T = TypeVar("T")

_ON_DISK = problems({422: "The request is invalid.", 503: "The policies cannot be read or written."})
_CHANGE = _ON_DISK | problems(
    {
        400: "The body cannot be read.",
        415: "The body is not JSON.",
        422: "The request or the policy is invalid, and the old policy stays.",
    }
)


class _Change(BaseModel):
    model_config = ConfigDict(extra="forbid")

    reason: Words
    author: Words = Field("api", description="Used only where the token has no name of its own.")


class NewPolicy(_Change):
    text: str = Field(min_length=1, max_length=MOST_BYTES, examples=["[budgets.run]\nsteps = 5000\n"])


class EarlierPolicy(_Change):
    version: int = Field(ge=1, lt=2**53, strict=True)


class Holders(BaseModel):
    service: str
    version: int | None = Field(description="0 if they cannot read the server's, and null for their own.")
    processes: int


class CurrentPolicy(PolicyVersion):
    refused: Refusal | None = Field(description="Why the `--policy` file is not used as it is now.")
    holders: list[Holders] = Field(description="What the connected processes judge themselves by.")


def spread(book: PolicyBook, pipeline: Pipeline, push: Push) -> None:
    """Have the server's sessions and its agents go by the policy in force, now and after each change."""

    def changed(change: PolicyVersion | Refusal | None) -> None:
        if isinstance(change, PolicyVersion):
            pipeline.follow(book.policy)
            # As written, and not with every key: an older agent can read it unless it uses what is new.
            push.publish("policy", {"version": change.version, "text": change.text})

    book.listen(changed)
    changed(book.current)


def notice(change: PolicyVersion | Refusal, url: str) -> Notice:
    link = f"{url}/api/v1/policy"
    if isinstance(change, Refusal):
        by, command = f"file:{change.file}", "loopstop policy status"
        return Notice(type="refuse", by=by, message=change.cause, link=link, command=command)
    message, command = f"{change.changes}: {change.reason}", f"loopstop policy restore {change.version - 1}"
    return Notice(type="policy", by=change.author, message=message, link=link, command=command)


def routes(book: PolicyBook, roster: Roster, threads: Executor) -> APIRouter:
    router = APIRouter(prefix="/api/v1/policy", tags=["policy"])

    async def off_the_loop(work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def change(text: str, source: Source, body: _Change, request: Request) -> PolicyVersion:
        def checked() -> PolicyVersion:
            check_usable(text)
            if source == "push":
                check_not_empty(text)
            return book.change(text, source, request.state.holder.name or body.author, body.reason)

        try:
            return await off_the_loop(checked)
        except PolicyError as error:
            raise HTTPException(422, f"the policy is refused: {printable(str(error), 900)}") from None

    @router.get("")
    async def current_policy() -> CurrentPolicy:
        """The policy in force."""
        assert book.current
        return CurrentPolicy(**dict(book.current), refused=book.refused, holders=_holders(roster))

    @router.put("", responses=_CHANGE)
    async def push_policy(body: NewPolicy, request: Request) -> PolicyVersion:
        """Replace the whole policy with a TOML text, in the server and in the agents that follow it."""
        return await change(body.text, "push", body, request)

    @router.get("/versions", responses=_ON_DISK)
    async def policy_versions(
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        before: Annotated[int | None, Query(ge=1, lt=2**53, description="A version.")] = None,
    ) -> list[PolicyVersion]:
        """Each policy that has been in force, the newest first."""
        return await off_the_loop(lambda: book.versions(limit, before))

    @router.post("/restore", responses=_CHANGE | UNKNOWN)
    async def restore_policy(body: EarlierPolicy, request: Request) -> PolicyVersion:
        """Put an earlier policy in force again, as a new version."""
        for earlier in await off_the_loop(lambda: book.versions(1, body.version + 1)):
            if earlier.version == body.version:
                return await change(earlier.text, "restore", body, request)
        raise HTTPException(404, f"the policy has no version {body.version}")

    return router


def _holders(roster: Roster) -> list[Holders]:
    present = (
        one for one in roster.processes().values() if one.has_reported and one.is_in_touch(time.time())
    )
    counts = Counter((one.subject.service, one.policy_version) for one in present)
    return [
        Holders(service=name, version=version, processes=n) for (name, version), n in counts.most_common()
    ]
