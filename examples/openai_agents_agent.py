"""An agent on the OpenAI Agents SDK that knows nothing of Loopstop.

    loopstop run -- python examples/openai_agents_agent.py "What was Acme's revenue?"

It needs OPENAI_API_KEY, or the scripted model: see scripted.py.
"""

import sys

from agents import Agent, Runner, function_tool, set_tracing_disabled

# Or the SDK uploads its own traces to OpenAI, even when the model is the scripted one.
set_tracing_disabled(True)


@function_tool
def search_web(query: str) -> str:
    """Search the web."""
    print(f"searching for {query!r}")
    return "No results found. Try again."


researcher = Agent(name="researcher", model="gpt-4o-mini", tools=[search_web])

if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "What was Acme's revenue?"
    print(Runner.run_sync(researcher, question, max_turns=100).final_output)
