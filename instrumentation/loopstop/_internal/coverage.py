"""Which of the host's libraries Loopstop fits, and saying so of one that it does not."""

import re
import sys
from dataclasses import dataclass
from functools import partial
from types import ModuleType

from wrapt import register_post_import_hook

from loopstop._internal.adapters import LIBRARIES, Library
from loopstop._internal.errors import shielded, warn_once


@dataclass(frozen=True)
class Stranger:
    """A library for agents or models that has no adapter."""

    module: str
    distribution: str
    # A framework that has an adapter traces its model, whichever client that goes through.
    is_client: bool = False


STRANGERS = (
    Stranger("agent_framework", "agent-framework-core"),
    Stranger("agno", "agno"),
    Stranger("autogen", "ag2"),
    Stranger("autogen_agentchat", "autogen-agentchat"),
    Stranger("claude_agent_sdk", "claude-agent-sdk"),
    Stranger("dspy", "dspy"),
    Stranger("google.adk", "google-adk"),
    Stranger("haystack", "haystack-ai"),
    Stranger("llama_index.core", "llama-index-core"),
    Stranger("semantic_kernel", "semantic-kernel"),
    Stranger("cohere", "cohere", is_client=True),
    Stranger("google.genai", "google-genai", is_client=True),
    Stranger("groq", "groq", is_client=True),
    Stranger("litellm", "litellm", is_client=True),
    Stranger("mistralai", "mistralai", is_client=True),
    Stranger("ollama", "ollama", is_client=True),
)


def installed_version(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def is_too_old(library: Library, version: str) -> bool:
    return _numbers(version) < _numbers(library.since)


def upgrade_command(library: Library) -> str:
    return f"{sys.executable} -m pip install --upgrade '{library.distribution}>={library.since}'"


def warn_on_import() -> None:
    for stranger in STRANGERS:
        register_post_import_hook(partial(_warn_of_stranger, stranger), stranger.module)


def _warn_of_stranger(stranger: Stranger, _: ModuleType) -> None:
    with shielded("looking at an import"):
        framework_loaded = any(
            (one.sign or one.module) in sys.modules for one in LIBRARIES if not one.is_client
        )
        if not (stranger.is_client and framework_loaded) and installed_version(stranger.distribution):
            warn_once(
                stranger.distribution,
                f"Loopstop cannot trace {stranger.distribution}. It sees and stops only the calls that go "
                "through the openai or anthropic client. `loopstop doctor` says more.",
            )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
