"""An agent on Pydantic AI that knows nothing of Loopstop.

    loopstop run -- python examples/pydantic_ai_agent.py "What was Acme's revenue?"

It needs OPENAI_API_KEY, or the scripted model: see scripted.py.
"""

import sys

from pydantic_ai import Agent

researcher = Agent("openai:gpt-4o-mini")


@researcher.tool_plain
def search_web(query: str) -> str:
    """Search the web."""
    print(f"searching for {query!r}")
    return "No results found. Try again."


if __name__ == "__main__":
    print(researcher.run_sync(" ".join(sys.argv[1:]) or "What was Acme's revenue?").output)
