"""The `openai` client, with Azure and every server that speaks its APIs."""

from contextlib import suppress

from loopstop._internal import clients
from loopstop._internal.formats import chat_completions, responses


def install() -> None:
    clients.guard(
        "openai",
        {
            "/chat/completions": chat_completions,
            "/responses": responses,
            **dict.fromkeys(("/completions", "/embeddings", "/responses/compact")),
        },
    )
    clients.watch_messages("openai.resources.chat.completions", "Completions", "messages")
    with suppress(ImportError):  # Before version 1.66.
        clients.watch_messages("openai.resources.responses", "Responses", "input")
