"""An agent on Anthropic's tool runner that knows nothing of Loopstop.

    loopstop run -- python examples/anthropic_agent.py "What was Acme's revenue?"

It needs `anthropic`, and ANTHROPIC_API_KEY or the scripted model: see scripted.py.
"""

import sys

from anthropic import Anthropic, beta_tool


@beta_tool
def search_web(query: str) -> str:
    """Search the web."""
    print(f"searching for {query!r}")
    return "No results found. Try again."


if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "What was Acme's revenue?"
    runner = Anthropic().beta.messages.tool_runner(
        model="claude-haiku-4-5",
        max_tokens=1024,
        tools=[search_web],
        messages=[{"role": "user", "content": question}],
    )
    print("".join(block.text for block in runner.until_done().content if block.type == "text"))
