"""The `anthropic` client."""

from loopstop._internal import clients
from loopstop._internal.formats import anthropic_messages


def install() -> None:
    clients.guard("anthropic", {"/v1/messages": anthropic_messages, "/v1/complete": None})
    clients.watch_messages("anthropic.resources.messages", "Messages", "messages")
