"""A crew on CrewAI that knows nothing of Loopstop.

    loopstop run -- python examples/crewai_agent.py "What was Acme's revenue?"

It needs OPENAI_API_KEY, or the scripted model: see scripted.py.
"""

import logging
import sys

from crewai import Agent, Crew, Task
from crewai.tools import tool

# It warns at every request that its token count is an estimate.
logging.getLogger("crewai.llms.base_llm").setLevel(logging.ERROR)


@tool
def search_web(query: str) -> str:
    """Search the web."""
    print(f"searching for {query!r}")
    return "No results found. Try again."


researcher = Agent(
    role="Researcher",
    goal="Answer questions about companies.",
    backstory="You check every figure.",
    llm="openai/gpt-4o-mini",
    tools=[search_web],
)
task = Task(description="{question}", expected_output="One sentence.", agent=researcher)
crew = Crew(agents=[researcher], tasks=[task])

if __name__ == "__main__":
    print(crew.kickoff({"question": " ".join(sys.argv[1:]) or "What was Acme's revenue?"}))
