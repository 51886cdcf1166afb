"""A LangChain agent, which is a LangGraph graph, that knows nothing of Loopstop.

    loopstop run -- python examples/langchain_agent.py "What was Acme's revenue?"

It needs langchain and langchain-openai, and OPENAI_API_KEY or the scripted model: see scripted.py.
"""

import sys

from langchain.agents import create_agent


def search_web(query: str) -> str:
    """Search the web."""
    print(f"searching for {query!r}")
    return "No results found. Try again."


if __name__ == "__main__":
    agent = create_agent("openai:gpt-4o-mini", [search_web], name="researcher")
    question = " ".join(sys.argv[1:]) or "What was Acme's revenue?"
    print(agent.invoke({"messages": [{"role": "user", "content": question}]})["messages"][-1].text)
