"""An agent on Strands that knows nothing of Loopstop.

    loopstop run -- python examples/strands_agent.py "What was Acme's revenue?"

It needs OPENAI_API_KEY, or the scripted model: see scripted.py.
"""

import sys

from strands import Agent, tool
from strands.models.openai import OpenAIModel


@tool
def search_web(query: str) -> str:
    """Search the web."""
    print(f"searching for {query!r}")
    return "No results found. Try again."


researcher = Agent(OpenAIModel(model_id="gpt-4o-mini"), tools=[search_web], callback_handler=None)

if __name__ == "__main__":
    print(researcher(" ".join(sys.argv[1:]) or "What was Acme's revenue?"))
