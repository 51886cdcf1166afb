"""The demo's agent: a hand-written tool loop that knows nothing of Loopstop. Its argument is its task."""

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

from openai import OpenAI

_PAGES = {
    "K2 pump seal size": "The K2 takes a 22 mm mechanical seal. See /manuals/k2.",
    "/manuals/k2": "Replace the seal every 4,000 hours.",
}
_TEST_RESULTS = iter(["1 failed"] * 6 + ["all passed"])

TOOLS: Mapping[str, Callable[..., str]] = {
    "search_web": lambda query: _PAGES.get(query, "No results found. Try again."),
    "read_page": lambda path: _PAGES[path],
    "edit_file": lambda change: "saved",
    "run_tests": lambda: next(_TEST_RESULTS),
}


def work(task: str, tools: Mapping[str, Callable[..., str]], model: str) -> str:
    client = OpenAI()
    offered: list[Any] = [{"type": "function", "function": {"name": name}} for name in tools]
    messages: list[Any] = [{"role": "user", "content": task}]
    while True:
        reply: Any = (
            client.chat.completions.create(model=model, messages=messages, tools=offered).choices[0].message
        )
        if not reply.tool_calls:
            return str(reply.content)
        messages.append(reply)
        for call in reply.tool_calls:
            result = tools[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    print(work(task=sys.argv[2], tools=TOOLS, model=sys.argv[1]))
