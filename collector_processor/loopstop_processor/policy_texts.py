"""Checking a policy's text before it replaces another, and saying how two policies differ."""

import tomllib
from collections.abc import Iterator
from typing import Any

from loopstop_detection.policy import Policy, PolicyError, parse_policy
from loopstop_detection.text import printable

# Every agent is sent it.
MOST_BYTES = 256 << 10
_DIFFERENCES_SHOWN = 8


def check_usable(text: str) -> None:
    """Raises PolicyError."""
    if len(text.encode()) > MOST_BYTES:
        raise PolicyError(f"it is larger than {MOST_BYTES >> 10} KiB")
    parse_policy(text.encode())


def check_not_empty(text: str) -> None:
    """An empty text is valid TOML, and is what a failed write or a mistaken command leaves."""
    if not tomllib.loads(text.lstrip("\ufeff")):
        raise PolicyError('it has no settings; to go back to the defaults, write extends = "default"')


def check_not_cut_off(text: str, before: str) -> None:
    """So is `steps = 5`, where `steps = 5000` was being written over the text `before`."""
    if parse_policy(text.encode()).hash == parse_policy(before.encode()).hash:
        return
    if _ends_a_line(before) and not _ends_a_line(text) and not text.splitlines()[-1].lstrip().startswith("#"):
        raise PolicyError("it may be cut off, as its last line has no line break; if not, add one")
    if before.startswith(text):
        raise PolicyError(
            "it may be cut off, as it is only the start of what it was; if not, end it with a comment"
        )


def differences(old: Policy, new: Policy) -> str:
    before, after = dict(_settings(old.as_table())), dict(_settings(new.as_table()))
    changed = [
        printable(f"{key} {before.get(key, 'unset')} -> {after.get(key, 'unset')}", 200)
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    left_out = len(changed) - _DIFFERENCES_SHOWN
    shown = ", ".join(changed[:_DIFFERENCES_SHOWN]) + (f" and {left_out} more" if left_out > 0 else "")
    return shown or "the same settings"


def _ends_a_line(text: str) -> bool:
    return text.rstrip(" \t").endswith("\n")


def _settings(table: dict[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{within}{key}.")
        else:
            yield within + key, value
