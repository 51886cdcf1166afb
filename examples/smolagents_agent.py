"""A smolagents agent that knows nothing of Loopstop.

    loopstop run -- python examples/smolagents_agent.py "What was Acme's revenue?"

It needs `smolagents[openai]`, and OPENAI_API_KEY or the scripted model: see scripted.py.
"""

import sys

from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool


@tool
def search_web(query: str) -> str:
    """Search the web.

    Args:
        query: What to look for.
    """
    print(f"searching for {query!r}")
    return "No results found. Try again."


if __name__ == "__main__":
    agent = ToolCallingAgent(
        [search_web], OpenAIModel("gpt-4o-mini"), max_steps=100, verbosity_level=LogLevel.OFF
    )
    print(agent.run(" ".join(sys.argv[1:]) or "What was Acme's revenue?"))
