"""Opening a `session()` block."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace

from opentelemetry.sdk.trace import ReadableSpan

from loopstop._internal import tracing
from loopstop._internal.belonging import current_scope, leave_lapsed_loan, use_loan
from loopstop._internal.carriers import lenders
from loopstop._internal.carriers.headers import read as read_headers
from loopstop._internal.runtime import Runtime
from loopstop._internal.work import LONGEST_PATH, Block, Scope
from loopstop_detection.text import encodable


def open_block(
    runtime: Runtime,
    session_id: str,
    user: str,
    agent: str,
    headers: Mapping[str, str] | None,
    owner: object = None,
) -> tuple[Scope, Callable[[BaseException | None], None]]:
    """The block's scope, and what to call when the block ends. `owner` is a framework's agent."""
    leave_lapsed_loan()
    outer = (read_headers(runtime, headers) if headers else None) or _around(runtime, owner is not None)
    use_loan()
    if outer and session_id not in ("", outer.session_id):
        outer = None
    if outer is None:
        outer = Scope(encodable(session_id) or secrets.token_hex(16), "", (), "", tracing.host_span())
    if outer.is_team:
        outer = replace(outer, agent_path=outer.agent_path[:-1], depth=outer.depth - 1)
    agent = encodable(agent or runtime.settings.service)
    block = Block(owner)
    path = (*outer.agent_path, agent)[-LONGEST_PATH:]
    user = encodable(user) or outer.user
    scope = Scope(
        outer.session_id, user, path, outer.run, None, block, outer.depth + 1, callers=outer.callers
    )
    runtime.attend(scope)

    def write(span: ReadableSpan) -> None:
        conversation = scope.conversations[-1] if scope.conversations else runtime.conversations.begin(scope)
        runtime.journal.add(conversation, conversation.run, span)

    span = tracing.tracer().start_span(
        f"invoke_agent {agent}",
        # A block in an abandoned generator is ended by the garbage collector.
        tracing.span_context(outer.parent, lambda ended: runtime.when_free(lambda: write(ended))),
        attributes={"gen_ai.operation.name": "invoke_agent"},
    )
    scope.parent = span.get_span_context()

    def close(error: BaseException | None) -> None:
        block.open, block.owner = False, None
        lenders.sweep()
        if error is not None:
            tracing.mark_failed(span, type(error).__qualname__)
        span.end()

    return scope, close


def _around(runtime: Runtime, brings_prompt: bool) -> Scope | None:
    """The scope that a nested block stands in, with the run that is going on there."""
    scope = current_scope.get()
    with runtime.lock:
        asker = None if scope else runtime.conversations.asker()
    if asker:
        return Scope(asker.session.id, "", asker.agent_path, asker.run, asker.reply_span, depth=asker.depth)
    if scope is None or scope.run or not scope.conversations:
        return scope
    with runtime.lock:
        conversation = runtime.conversations.here()
    # A framework's agent that no model asked for is given a task of its own.
    joins = conversation and (+conversation.awaited or not brings_prompt)
    return replace(scope, run=conversation.run if conversation and joins else "")
