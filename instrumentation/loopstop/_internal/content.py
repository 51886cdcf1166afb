"""Turning a tool's arguments and result into span attributes."""

from typing import Any

import orjson

from loopstop._internal.signing import sign

MAX_CHARACTERS = 256 << 10
CUT_MARK = " characters in all, signed "


def tool_attributes(name: str, call_id: str, arguments: object, result: object) -> dict[str, str]:
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call_id or None,
        "gen_ai.tool.call.arguments": as_text(arguments),
        "gen_ai.tool.call.result": as_text(result),
    }
    return {key: value for key, value in attributes.items() if value is not None}


def as_text(value: object) -> str | None:
    """None for what has no faithful text: a `repr` can be the same for two things that differ."""
    if value is None:
        return None
    try:
        text = (
            value if isinstance(value, str) else orjson.dumps(value, _plain, orjson.OPT_NON_STR_KEYS).decode()
        )
    except TypeError:
        return None
    if len(text) <= MAX_CHARACTERS:
        return text
    return f"{text[:MAX_CHARACTERS]}… [{len(text)}{CUT_MARK}{sign(text)}]"


def _plain(value: Any) -> object:
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError
