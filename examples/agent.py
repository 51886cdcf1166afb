"""A hand-written tool loop that knows nothing of Loopstop.

    loopstop run -- python examples/agent.py "What was Acme's revenue?"

It needs OPENAI_API_KEY, or the scripted model: see scripted.py.
"""

import json
import sys
from typing import Any

from openai import OpenAI

SEARCH_WEB: Any = {
    "type": "function",
    "function": {
        "name": "search_web",
        "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    },
}


def search_web(query: str) -> str:
    print(f"searching for {query!r}")
    return "No results found. Try again."


def answer(question: str) -> str:
    client = OpenAI()
    messages: list[Any] = [{"role": "user", "content": question}]
    while True:
        response = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=[SEARCH_WEB])
        reply: Any = response.choices[0].message
        if not reply.tool_calls:
            return str(reply.content)
        messages.append(reply)
        for call in reply.tool_calls:
            result = search_web(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    print(answer(" ".join(sys.argv[1:]) or "What was Acme's revenue?"))
